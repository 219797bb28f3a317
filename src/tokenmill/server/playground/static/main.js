// The conversation, and what the page's controls do.

import { Api } from "./api.js";
import { byId, element } from "./dom.js";
import { Figures } from "./figures.js";
import { Reply } from "./reply.js";
import { buildRequest } from "./request.js";
import { showAlternatives } from "./tokens.js";

const api = new Api();
const [log, input, settings] = ["log", "message", "settings"].map(byId);
let history = [];
let running = null; // the AbortController of the reply under way
let isFramePending = false;

/** The first call of the last reply that has no result yet. */
function unansweredCall(messages) {
  const last = messages.findLastIndex((message) => message.role === "assistant");
  return messages[last]?.tool_calls?.[messages.length - 1 - last];
}

function typedMessage() {
  const call = unansweredCall(history);
  const sender = call ? { role: "tool", tool_call_id: call.id } : { role: "user" };
  return { ...sender, content: input.value };
}

function refreshControls() {
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  const call = unansweredCall(history);
  input.placeholder = call ? `Type the result of ${call.function.name}` : "Message";
}

/** Runs an action and shows its error, if it has one. */
async function attempt(action) {
  byId("error").hidden = true;
  try {
    await action();
  } catch (error) {
    byId("error").textContent = error.message;
    byId("error").hidden = false;
    if (error.status === 401) byId("key-field").hidden = false;
  }
  refreshControls();
}

async function send() {
  if (running || !input.value.trim()) return;
  const [own, message] = [history, typedMessage()];
  const body = buildRequest(settings, [...own, message]);
  const bubble = element("div", `message ${message.role}`, message.content);
  log.append(bubble);
  log.scrollTop = log.scrollHeight;
  input.value = "";
  own.push(message);
  if (unansweredCall(own)) return;

  const reply = new Reply();
  try {
    await stream(body, reply);
  } catch (error) {
    if (!reply.node.isConnected && own === history) {
      // Nothing came, so the message goes back to where it can be sent again.
      own.pop();
      bubble.remove();
      input.value ||= message.content;
    }
    if (error.name !== "AbortError") throw error;
    reply.note("Stopped.");
  } finally {
    running = null;
    if (reply.node.isConnected) own.push(reply.toMessage());
  }
}

/** Call it before the log grows. It measures once a frame, since measuring lays out the page. */
function followEnd() {
  if (isFramePending) return;
  isFramePending = true;
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  requestAnimationFrame(() => {
    isFramePending = false;
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  });
}

async function stream(body, reply) {
  running = new AbortController();
  refreshControls();
  const figures = new Figures(() => api.cacheUse(body.model));
  for await (const chunk of api.streamChat(body, running.signal)) {
    followEnd();
    if (!reply.node.isConnected) log.append(reply.node);
    for (const choice of chunk.choices) reply.add(choice);
    figures.update(chunk.usage);
  }
}

/** The request that Send would make; or, with nothing typed, the last one. */
async function copyAsCurl() {
  const asked = history.slice(0, history.findLastIndex(({ role }) => role !== "assistant") + 1);
  const messages = input.value.trim() ? [...history, typedMessage()] : asked;
  if (!messages.length) throw new Error("Type a message first.");
  const command = api.asCurl(buildRequest(settings, messages));
  // It is shown too, since only secure origins may use the clipboard.
  byId("curl").textContent = command;
  byId("curl").hidden = false;
  await navigator.clipboard?.writeText(command);
}

async function loadModels() {
  byId("model").replaceChildren(...(await api.listModels()).map((name) => new Option(name)));
}

for (const form of document.forms) form.addEventListener("submit", (e) => e.preventDefault());
byId("composer").addEventListener("submit", () => attempt(send));
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  attempt(send);
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () =>
  attempt(() => {
    running?.abort();
    history = [];
    log.replaceChildren();
    input.focus();
  }),
);
byId("copy").addEventListener("click", () => attempt(copyAsCurl));
byId("key").addEventListener("change", ({ target }) => {
  api.key = target.value.trim();
  attempt(loadModels);
});
byId("show-settings").addEventListener("click", ({ target }) => {
  target.ariaExpanded = target.ariaExpanded !== "true";
});
document.addEventListener("pointerover", ({ target }) => showAlternatives(target));
attempt(loadModels);
