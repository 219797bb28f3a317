// Turns the settings and a conversation's turns into a request's body.

import { sentTurns } from "./conversation.js";
import { readSettings } from "./settings.js";

export async function buildRequest(model, turns) {
  const { system, logprobs, schema, tools, require_call, ...sampling } = readSettings();
  const messages = await Promise.all(sentTurns(turns).map(toMessage));
  if (system) messages.unshift({ role: "system", content: system });
  const body = { model, messages, ...sampling, tools };
  if (logprobs) Object.assign(body, { logprobs: true, top_logprobs: 5 });
  if (schema !== undefined) {
    body.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  }
  // After a result the model must be free to answer.
  if (tools && require_call && messages.at(-1).role !== "tool") body.tool_choice = "required";
  return body;
}

async function toMessage(turn) {
  const { role, text, images, callId } = turn;
  if (role === "assistant") return toAssistantMessage(turn);
  if (!images.length) return { role, tool_call_id: callId, content: text };
  const urls = await Promise.all(images.map(toDataUrl));
  const content = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) content.push({ type: "text", text });
  return { role, tool_call_id: callId, content };
}

/** Calls that were cut off are left out. */
function toAssistantMessage({ role, text, reasoning, calls, ending }) {
  const message = { role, content: text, reasoning: reasoning || undefined };
  if (ending !== "tool_calls") return message;
  const toCall = ({ id, name, text }) => ({ id, type: "function", function: { name, arguments: text } });
  return { ...message, tool_calls: calls.map(toCall) };
}

function toDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
