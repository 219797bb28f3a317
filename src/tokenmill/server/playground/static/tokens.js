// Tokens coloured by their probability, and the alternatives to the one under the pointer.

import { byId, element } from "./dom.js";

const scores = new WeakMap(); // a token's element to its entry in `logprobs`

/** Text can lag behind its tokens and leaves out markers, so each piece is looked up in them. */
export class TokenPainter {
  #decoder = new TextDecoder();
  #unused = []; // { text, entry }

  add(entries) {
    for (const entry of entries) {
      const text = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
      this.#unused.push({ text, entry });
    }
  }

  paint(text) {
    const start = this.#unused.map((token) => token.text).join("").indexOf(text);
    if (start < 0) return [text];
    this.#take(start);
    return this.#take(text.length).map(({ text, entry }) => {
      const node = element("span", "token", text);
      node.style.setProperty("--doubt", (1 - Math.exp(entry.logprob)) ** 2);
      scores.set(node, entry);
      return node;
    });
  }

  #take(length) {
    const taken = [];
    while (length > 0) {
      const first = this.#unused[0];
      const text = first.text.slice(0, length);
      taken.push({ text, entry: first.entry });
      length -= text.length;
      first.text = first.text.slice(text.length);
      if (!first.text) this.#unused.shift();
    }
    return taken;
  }
}

/** Shows the alternatives if `target` is a token, and otherwise hides them. */
export function showAlternatives(target) {
  const popup = byId("alternatives");
  const entry = scores.get(target);
  popup.hidden = !entry;
  if (!entry) return;
  const isChosen = (other) => other.token === entry.token && other.logprob === entry.logprob;
  const listed = entry.top_logprobs.some(isChosen) ? [] : [entry];
  const rows = [...entry.top_logprobs, ...listed].map((other) => {
    const share = `${(100 * Math.exp(other.logprob)).toFixed(1)}%`;
    const cells = [JSON.stringify(other.token), share].map((text) => element("span", "", text));
    const row = element("div", isChosen(other) ? "code chosen" : "code", ...cells);
    row.style.setProperty("--share", share);
    return row;
  });
  popup.replaceChildren(...rows);
  const { left, top, bottom } = target.getBoundingClientRect();
  const fitsBelow = bottom + popup.offsetHeight + 12 < innerHeight;
  popup.style.left = `${Math.max(8, Math.min(left, innerWidth - popup.offsetWidth - 8))}px`;
  popup.style.top = `${fitsBelow ? bottom + 6 : top - popup.offsetHeight - 6}px`;
}
