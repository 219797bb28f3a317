// A growing text, shown as Markdown. The server renders and sanitizes it.

import { api } from "./api.js";
import { copyButton, element } from "./dom.js";

const MIN_PAUSE_MS = 120;
const PAUSE_PER_RENDERING = 8; // so that rendering takes little of the model's processor

// One request at a time, however many replies a conversation opens with.
let queue = Promise.resolve();

export class MarkdownView {
  node = element("div", "content plain");
  #text = "";
  #blocks = null; // the HTML of each child of `node`, or null while it shows plain text
  #isRendering = false;

  async show(text) {
    if (text === this.#text) return;
    this.#text = text;
    if (!this.#blocks) this.node.textContent = text;
    if (this.#isRendering) return;
    this.#isRendering = this.node.ariaBusy = true;
    for (let rendered; rendered !== this.#text; ) {
      let tookMs;
      await (queue = queue.then(async () => {
        const startMs = performance.now();
        await this.#render((rendered = this.#text));
        tookMs = performance.now() - startMs;
      }));
      this.node.ariaBusy = rendered !== this.#text;
      const pauseMs = Math.min(1000, Math.max(MIN_PAUSE_MS, PAUSE_PER_RENDERING * tookMs));
      await new Promise((resolve) => setTimeout(resolve, pauseMs));
    }
    this.#isRendering = false;
  }

  async #render(text) {
    const answer = await api.post("playground/markdown", { text }).catch(() => null);
    this.node.classList.toggle("plain", !answer);
    if (answer) return this.#replaceBlocks(answer.html);
    this.#blocks = null;
    this.node.textContent = this.#text;
  }

  /** Blocks that have not changed stay, and so does a selection or the focus in them. */
  #replaceBlocks(html) {
    const template = document.createElement("template");
    template.innerHTML = html;
    const children = [...template.content.children];
    const blocks = children.map((child) => child.outerHTML);
    let numKept = 0;
    while (numKept < blocks.length && blocks[numKept] === this.#blocks?.[numKept]) numKept++;
    for (const stale of [...this.node.childNodes].slice(numKept)) stale.remove();
    this.node.append(...children.slice(numKept));
    this.#blocks = blocks;
    for (const code of this.node.querySelectorAll("pre > code:only-child")) {
      code.before(copyButton(() => code.textContent));
    }
  }
}
