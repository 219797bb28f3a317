"""Batches, structured output and scores, with the model in this process."""

from tokenmill import LLM, SamplingParams, StructuredOutputsParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=12)
    for result in llm.generate(["Once upon a time", "The capital of France is"], params):
        print(f"{result.prompt}{result.outputs[0].text}")

    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}, "is_big": {"type": "boolean"}},
        "required": ["city", "is_big"],
        "additionalProperties": False,
    }
    params = SamplingParams(
        temperature=0, max_tokens=60, structured_outputs=StructuredOutputsParams(json=schema)
    )
    (result,) = llm.chat([{"role": "user", "content": "Name a city in Japan, as JSON."}], params)
    print(result.outputs[0].text)

    answers = [" Paris", " Rome"]
    for answer, score in zip(answers, llm.score("The capital of France is", answers), strict=True):
        print(f"{answer}: {score.cumulative_logprob:.2f}")
