// How a message and a reply look, with their buttons.

import { button, copyButton, element, onEnter, thumbnail } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { closeAlternatives, TokenView } from "./tokens.js";

/** Text only grows, and appending to it keeps a selection. */
function growTo(node, text) {
  node.appendData(text.slice(node.length));
}

export class MessageView {
  /** `resend` takes the edited text. */
  constructor({ role, text, images }, resend) {
    const bubble = element("div", "bubble", ...images.map(thumbnail), element("div", "text", text));
    const edit = button("Edit", "edit", () => this.#edit(text, resend));
    this.node = element("div", `message ${role}`, bubble, element("div", "actions", edit));
  }

  update() {}

  #edit(text, resend) {
    const shown = [...this.node.children];
    const editor = element("textarea", "editor");
    editor.ariaLabel = "Edit the message";
    editor.value = text;
    const close = () => {
      this.node.replaceChildren(...shown);
      this.node.querySelector(".edit").focus();
    };
    const send = () => resend(editor.value);
    const buttons = [button("Cancel", "", close), button("Send again", "resend", send)];
    onEnter(editor, send);
    editor.addEventListener("keydown", ({ key }) => key === "Escape" && close());
    this.node.replaceChildren(editor, element("div", "actions", ...buttons));
    editor.focus();
  }
}

export class ReplyView {
  #reply;
  #isRunning = false;
  #reasoning = new Text();
  #thinking = element("details", "reasoning", element("summary", "", "Reasoning"), this.#reasoning);
  #markdown = new MarkdownView();
  #json = new Text();
  #calls = element("div", "");
  #parts;
  #tokens = new TokenView();
  #note = element("div", "note");
  #toggle = button("Tokens", "show-tokens", () => this.#showTokens(this.#tokens.node.hidden));
  #retry;

  constructor(reply, retry) {
    this.#reply = reply;
    this.#retry = button("Retry", "retry", retry);
    const answer = reply.isJson ? element("div", "content plain code", this.#json) : this.#markdown.node;
    this.#parts = element("div", "", this.#thinking, answer, this.#calls);
    const model = element("span", "note model", reply.model);
    const actions = [copyButton(() => reply.text), this.#toggle, this.#retry, model];
    const children = [this.#parts, this.#tokens.node, this.#note];
    this.node = element("div", "message assistant", ...children, element("div", "actions", ...actions));
    this.#thinking.open = this.#tokens.node.hidden = true;
    this.#toggle.ariaPressed = false;
    this.#tokens.node.addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && !closeAlternatives()) this.#toggle.focus();
    });
  }

  update(isRunning) {
    const { text, reasoning, calls, tokens, isJson, ending } = this.#reply;
    this.#isRunning = isRunning;
    this.#thinking.hidden = !reasoning;
    growTo(this.#reasoning, reasoning);
    if (isJson) growTo(this.#json, text);
    else this.#markdown.show(text);
    calls.forEach((call, index) => {
      if (!this.#calls.children[index]) {
        this.#calls.append(element("div", "call code", element("strong", "", call.name), ""));
      }
      growTo(this.#calls.children[index].lastChild, call.text);
    });
    if (!this.#tokens.node.hidden) this.#tokens.show(tokens, !isRunning);
    this.#toggle.hidden = !tokens.length;
    this.#retry.hidden = isRunning;
    this.#note.textContent = this.#status();
    this.#note.className = ["failed", "length"].includes(ending) ? "note status warning" : "note status";
  }

  #status() {
    const { ending, error, figures } = this.#reply;
    if (ending === "failed") return error;
    if (ending === "length") return "Cut off at the token limit. Raise Max tokens, and retry.";
    if (ending) return "";
    if (!this.#isRunning) return "Stopped.";
    return figures.numPrompt ? "" : "Waiting for the model…";
  }

  #showTokens(areShown) {
    this.#toggle.ariaPressed = this.#parts.hidden = areShown;
    this.#tokens.node.hidden = !areShown;
    this.update(this.#isRunning);
    if (areShown) this.#tokens.focus();
  }
}
