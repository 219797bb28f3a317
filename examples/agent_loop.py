"""A whole agent loop with the `openai` client: the model calls a tool, and reads its result.

tokenmill serve HuggingFaceTB/SmolLM2-1.7B-Instruct --quantization int8
python examples/agent_loop.py [http://127.0.0.1:8000]
"""

import json
import sys
from typing import Literal

import openai
import pydantic

TEMPERATURES_CELSIUS = {"Oslo": 4, "Cairo": 31, "Lima": 19}


class Temperature(pydantic.BaseModel):
    """Get the current temperature in a city."""

    city: Literal["Oslo", "Cairo", "Lima"]


def run_tool(arguments: str) -> str:
    city = Temperature.model_validate_json(arguments).city  # a finished call always fits its schema
    return json.dumps({"city": city, "celsius": TEMPERATURES_CELSIUS[city]})


def main(url: str = "http://127.0.0.1:8000") -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    model = client.models.list().data[0].id
    messages: list = [{"role": "user", "content": "How warm is it in Cairo right now?"}]
    # The model must look something up, may then look again, and must answer in the end.
    for tool_choice in ("required", "auto", "none"):
        (choice,) = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[openai.pydantic_function_tool(Temperature, name="get_temperature")],
            tool_choice=tool_choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=60,
        ).choices
        if choice.finish_reason != "tool_calls":
            print("Answer:", choice.message.content)
            return
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = run_tool(call.function.arguments)
            print(f"Call: {call.function.name}({call.function.arguments})\nResult: {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    main(*sys.argv[1:])
