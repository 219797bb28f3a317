"""Mounts Tokenmill in a FastAPI service, beside the service's own routes.

Run this file to try it in process. To serve it: uvicorn --app-dir examples mount_in_fastapi:service
"""

from fastapi import FastAPI
from fastapi.testclient import TestClient

from tokenmill import create_app

service = FastAPI()
service.mount("/llm", create_app("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=512))


@service.get("/")
def home() -> dict[str, str]:
    return {"openai_base_url": "/llm/v1"}


if __name__ == "__main__":
    with TestClient(service) as client:
        base_url = client.get("/").json()["openai_base_url"]
        question = {"role": "user", "content": "What is the capital of France?"}
        body = {"messages": [question], "temperature": 0, "max_tokens": 12}
        reply = client.post(f"{base_url}/chat/completions", json=body).raise_for_status()
        print(reply.json()["choices"][0]["message"]["content"])
