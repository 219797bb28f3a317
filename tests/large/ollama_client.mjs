// Drives a server with Ollama's JavaScript client: node ollama_client.mjs URL MODEL
import assert from "node:assert/strict";
import { Ollama } from "ollama";

const [host, model] = process.argv.slice(2);
const client = new Ollama({ host });
const options = { temperature: 0, num_predict: 40 };
const messages = [{ role: "user", content: "What is the capital of France?" }];

assert.ok((await client.list()).models.some((each) => each.name === model));
assert.ok((await client.show({ model })).capabilities.includes("tools"));
assert.equal((await client.pull({ model })).status, "success");

const whole = await client.chat({ model, messages, options, keep_alive: "1h" });
assert.match(whole.message.content, /Paris/);
let streamed = "";
for await (const part of await client.chat({ model, messages, options, stream: true })) {
  streamed += part.message.content;
}
assert.equal(streamed, whole.message.content);
const generated = await client.generate({ model, prompt: messages[0].content, options });
assert.equal(generated.response, whole.message.content);

const format = { type: "object", properties: { city: { enum: ["Paris"] } }, required: ["city"] };
const structured = await client.chat({ model, messages, options, format });
assert.equal(JSON.parse(structured.message.content).city, "Paris");

const stream = await client.generate({ model, prompt: "Tell a long story.", stream: true });
await assert.rejects(async () => {
  for await (const _ of stream) stream.abort();
}, { name: "AbortError" });

assert.ok((await client.ps()).models.some((each) => each.name === model));
await assert.rejects(client.chat({ model: "absent", messages }), { status_code: 404 });
