// Which conversation is open, and what the page's controls do to it.

import { api } from "./api.js";
import { clearDraft, openDraft, readDraft } from "./composer.js";
import { Conversation, unansweredCall } from "./conversation.js";
import { attempt, button, byId, element, onEnter, showError } from "./dom.js";
import { showFigures } from "./figures.js";
import { showTurns } from "./log.js";
import { chosenModel, readsImages, useModel, watchModels } from "./models.js";
import { closePanels } from "./panels.js";
import { buildRequest } from "./request.js";
import { showRetrieval } from "./retrieval.js";
import { restoreSettings } from "./settings.js";
import * as store from "./store.js";
import { closeAlternatives } from "./tokens.js";

const NEW = "new"; // in the address, and as its draft's id, while a conversation has no turns
const input = byId("message");
const running = new Map(); // by id: a reply goes on while another conversation is open
let current = new Conversation();
let isPreparing = false;

function render() {
  const { turns, isRunning } = current;
  showTurns(current, { resend, retry });
  showFigures(turns.at(-1)?.figures);
  const call = unansweredCall(turns);
  input.placeholder = call ? `Type the result of ${call.name}` : "Message";
  if (!isRunning && document.activeElement === byId("stop")) input.focus();
  byId("send").disabled = isRunning;
  byId("stop").hidden = !isRunning;
}

let listed = "";

async function renderList() {
  const entries = await store.listConversations();
  if (listed === (listed = JSON.stringify([current.id, entries]))) return;
  const item = ({ id, title }) => {
    const link = element("a", "", title);
    link.href = `#${id}`;
    link.ariaCurrent = id === current.id ? "page" : null;
    link.addEventListener("click", () => {
      closePanels();
      input.focus();
    });
    const remove = button("×", "remove", () => confirm(`Delete "${title}"?`) && forget(id));
    remove.ariaLabel = `Delete ${title}`;
    return element("li", "", link, remove);
  };
  byId("chat-list").replaceChildren(...entries.map(item));
}

const onSaved = () => renderList().catch(showError);

async function show(conversation) {
  current.removeEventListener("change", render);
  current = conversation;
  current.addEventListener("change", render);
  render();
  await Promise.all([openDraft(current.turns.length ? current.id : NEW), renderList()]);
}

/** The address names the conversation, so a reload, Back and a second tab all work. */
async function openAddress() {
  const { hash } = location;
  const id = hash.slice(1) || (await store.listConversations())[0]?.id || NEW;
  const conversation = running.get(id) ?? new Conversation(await store.loadConversation(id));
  if (hash !== location.hash) return;
  history.replaceState(null, "", `#${conversation.turns.length ? id : NEW}`);
  await show(conversation);
}

async function forget(id) {
  running.get(id)?.discard();
  running.delete(id);
  await store.deleteConversation(id);
  await openAddress();
  input.focus();
}

/** Continues `target` from these turns. Nothing changes if the settings have a mistake. */
async function ask(target, turns, onAccepted) {
  if (isPreparing) return;
  if (current.isRunning) throw new Error("Wait for the reply to end, or stop it.");
  isPreparing = true;
  const body = await buildRequest(useModel(), turns).finally(() => (isPreparing = false));
  onAccepted?.();
  closePanels();
  input.focus();
  running.set(target.id, target);
  target.addEventListener("saved", onSaved);
  const replying = target.continueFrom(turns, body).finally(() => {
    if (!target.isRunning) running.delete(target.id);
  });
  if (location.hash !== `#${target.id}`) history.pushState(null, "", `#${target.id}`);
  await Promise.all([show(target), replying]);
}

function typedMessage() {
  const call = unansweredCall(current.turns);
  return { role: call ? "tool" : "user", callId: call?.id, ...readDraft() };
}

const isBlank = ({ text, images }) => !text.trim() && !images.length;

async function send() {
  const message = typedMessage();
  if (current.isRunning || isBlank(message)) return;
  await ask(current, [...current.turns, message], clearDraft);
}

/** Going back past the last exchange starts a new conversation, so that no turn is lost. */
function redo(turn, replacements) {
  const index = current.turns.indexOf(turn);
  const isLast = current.turns.slice(index + 1).every(({ role }) => role === "assistant");
  const turns = [...current.turns.slice(0, index), ...replacements];
  return ask(isLast ? current : new Conversation(), turns);
}

function retry(reply) {
  return redo(reply, []);
}

function resend(message, text) {
  const edited = { ...message, text };
  if (isBlank(edited)) throw new Error("Type a message first.");
  return redo(message, [edited]);
}

/** The request that Send would make; or, with nothing typed, the last one. */
async function copyAsCurl() {
  const [{ turns }, message] = [current, typedMessage()];
  const asked = turns.slice(0, turns.findLastIndex(({ role }) => role !== "assistant") + 1);
  const sent = isBlank(message) ? asked : [...turns, message];
  if (!sent.length) throw new Error("Type a message first.");
  const command = api.asCurl(await buildRequest(chosenModel()?.id, sent));
  // It is shown too, since only secure origins may use the clipboard.
  byId("curl").textContent = command;
  byId("curl").hidden = false;
  await navigator.clipboard?.writeText(command);
}

for (const form of document.forms) form.addEventListener("submit", (e) => e.preventDefault());
byId("composer").addEventListener("submit", () => attempt(send));
onEnter(input, send);
byId("stop").addEventListener("click", () => current.stop());
byId("new-chat").addEventListener("click", () => {
  location.hash = NEW;
  closePanels();
  input.focus();
});
byId("copy-curl").addEventListener("click", () => attempt(copyAsCurl));
document.addEventListener("keydown", ({ key }) => key === "Escape" && closeAlternatives());
addEventListener("hashchange", () => attempt(openAddress));
store.onChangeInOtherTab((id) => (id === current.id ? openAddress() : renderList()).catch(showError));

restoreSettings();
await Promise.all([
  openAddress().catch(showError),
  watchModels(() => {
    byId("attach").hidden = !readsImages();
    showRetrieval();
  }),
]);
document.body.ariaBusy = false;
