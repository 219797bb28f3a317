"""Retrieves, reranks and answers, on one port. First: tokenmill serve --config examples/rag.toml"""

import sys

import numpy as np
from openai import OpenAI

QUESTION = "How long is the Danube?"
DOCUMENTS = [
    "Vienna, Budapest and Belgrade all lie on the Danube.",
    "The Danube runs for 2,850 km, from the Black Forest to the Black Sea.",
    "The Rhine is 1,230 km long.",
    "Sourdough needs flour, water, salt and time.",
]

url = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")

reply = client.embeddings.create(model="embedder", input=[QUESTION, *DOCUMENTS])
question, *documents = (item.embedding for item in reply.data)
nearest = [DOCUMENTS[index] for index in np.argsort(-np.dot(documents, question))[:3]]

body = {"model": "reranker", "query": QUESTION, "documents": nearest, "top_n": 1}
source = client.post("/rerank", body=body, cast_to=object)["results"][0]["document"]["text"]
print("Source:", source)

messages = [{"role": "user", "content": f"{source}\n\n{QUESTION}"}]
answer = client.chat.completions.create(
    model="chat", messages=messages, temperature=0, max_tokens=24
)
print("Answer:", answer.choices[0].message.content)
