"""Two chats that stream at the same time, batched together on one model."""

import asyncio

from tokenmill import AsyncLLM, SamplingParams


async def answer(llm: AsyncLLM, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    async for piece in llm.stream_chat(messages, SamplingParams(temperature=0, max_tokens=8)):
        print(f"{question} {piece.finish_reason or repr(piece.text)}")


async def main() -> None:
    async with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        await asyncio.gather(answer(llm, "What is a cat?"), answer(llm, "What is rain?"))


asyncio.run(main())
