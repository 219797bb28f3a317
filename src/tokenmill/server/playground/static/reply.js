// One reply as it streams in: on the page, and as a message for the history.

import { element } from "./dom.js";
import { TokenPainter } from "./tokens.js";

export class Reply {
  #painter = new TokenPainter();
  #reasoning = element("details", "reasoning", element("summary", "", "Reasoning"));
  #content = element("div", "content");
  #calls = []; // { call, node }
  #message = { role: "assistant", content: "" };
  #finishReason = null;
  node = element("div", "message assistant", this.#reasoning, this.#content);

  constructor() {
    this.#reasoning.hidden = this.#reasoning.open = true;
  }

  add({ delta, logprobs, finish_reason }) {
    this.#painter.add(logprobs?.content ?? []);
    if (delta.reasoning) {
      this.#reasoning.hidden = false;
      this.#reasoning.append(...this.#painter.paint(delta.reasoning));
      this.#message.reasoning = (this.#message.reasoning ?? "") + delta.reasoning;
    }
    if (delta.content) {
      this.#content.append(...this.#painter.paint(delta.content));
      this.#message.content += delta.content;
    }
    for (const piece of delta.tool_calls ?? []) this.#addToCall(piece);
    this.#finishReason ??= finish_reason;
    if (finish_reason === "length") this.note("Cut off at the token limit.");
  }

  note(text) {
    this.node.append(element("div", "note", text));
  }

  /** Calls that were cut off stay out of the history. */
  toMessage() {
    if (this.#finishReason !== "tool_calls") return this.#message;
    return { ...this.#message, tool_calls: this.#calls.map(({ call }) => call) };
  }

  #addToCall({ index, id, function: { name, arguments: text = "" } }) {
    if (name) {
      const node = element("div", "call code", element("strong", "", name));
      this.#calls[index] = { node, call: { id, type: "function", function: { name, arguments: "" } } };
      this.node.append(node);
    }
    this.#calls[index].call.function.arguments += text;
    this.#calls[index].node.append(text);
  }
}
