// One conversation's turns, and the reply that streams into it. It knows nothing of the page.
//
// A message: { role: "user" or "tool", text, images: [Blob], callId }
// A reply:   { role: "assistant", model, text, reasoning, calls: [{ id, name, text }], isJson,
//              tokens: [entry of `logprobs`], figures, ending, error }
// `ending` is a finish reason or "failed", and is null if the reply runs or was stopped.

import { api } from "./api.js";
import { Stopwatch } from "./figures.js";
import { explain } from "./settings.js";
import { saveConversation } from "./store.js";

const SAVE_EVERY_MS = 1000;
const MAX_TITLE_LENGTH = 80;

const isEmpty = (reply) => !(reply.text || reply.reasoning || reply.calls.length);

/** What the model sees. A message that was refused is left out, or every later one would be. */
export function sentTurns(turns) {
  const isRefusal = (turn) => turn?.ending === "failed" && isEmpty(turn);
  return turns.filter((turn, index) =>
    turn.role === "assistant" ? !isEmpty(turn) : !isRefusal(turns[index + 1]),
  );
}

/** The first call of the last reply that has no result yet. */
export function unansweredCall(turns) {
  const sent = sentTurns(turns);
  const last = sent.findLastIndex(({ role }) => role === "assistant");
  return sent[last]?.ending === "tool_calls" ? sent[last].calls[sent.length - 1 - last] : undefined;
}

/** It fires "change" whenever a turn comes, goes or grows. */
export class Conversation extends EventTarget {
  #running = null; // the AbortController of the reply under way
  #isDeleted = false;

  constructor({ id = crypto.getRandomValues(new Uint32Array(2)).join("-"), turns = [] } = {}) {
    super();
    this.id = id;
    this.turns = turns;
  }

  get isRunning() {
    return this.#running !== null;
  }

  stop() {
    this.#running?.abort();
  }

  /** Stops it, and keeps it from being saved again. */
  discard() {
    this.#isDeleted = true;
    this.stop();
  }

  async save() {
    if (this.#isDeleted) return;
    const title = this.turns[0].text.trim().slice(0, MAX_TITLE_LENGTH) || "An image";
    await saveConversation({ id: this.id, title, updatedMs: Date.now(), turns: this.turns });
    this.dispatchEvent(new Event("saved"));
  }

  /** Makes these the turns and, unless a call still lacks its result, streams a reply. */
  async continueFrom(turns, body) {
    this.turns = turns;
    if (!unansweredCall(turns)) await this.#reply(body);
    this.#announce();
    await this.save();
  }

  async #reply(body) {
    const reply = {
      role: "assistant",
      model: body.model,
      isJson: "response_format" in body,
      ...{ text: "", reasoning: "", calls: [], tokens: [], figures: {}, ending: null },
    };
    this.turns.push(reply);
    this.#running = new AbortController();
    this.#announce();
    const saveQuietly = () => this.save().catch(() => {}); // the last save reports any failure
    const saving = setInterval(saveQuietly, SAVE_EVERY_MS);
    saveQuietly();
    const stopwatch = new Stopwatch(reply.figures, () => api.cacheUse(body.model));
    try {
      for await (const chunk of api.streamChat(body, this.#running.signal)) {
        for (const choice of chunk.choices) addChoice(reply, choice);
        stopwatch.update(chunk.usage, () => this.#announce());
        this.#announce();
      }
    } catch (error) {
      if (error.name !== "AbortError") {
        Object.assign(reply, { ending: "failed", error: explain(error) });
      }
    } finally {
      clearInterval(saving);
      this.#running = null;
    }
  }

  #announce() {
    this.dispatchEvent(new Event("change"));
  }
}

function addChoice(reply, { delta, logprobs, finish_reason }) {
  reply.reasoning += delta.reasoning ?? "";
  reply.text += delta.content ?? "";
  reply.tokens.push(...(logprobs?.content ?? []));
  for (const { index, id, function: piece } of delta.tool_calls ?? []) {
    reply.calls[index] ??= { id, name: piece.name, text: "" };
    reply.calls[index].text += piece.arguments ?? "";
  }
  reply.ending ??= finish_reason;
}
