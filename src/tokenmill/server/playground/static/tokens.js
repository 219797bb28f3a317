// A reply's tokens, coloured by their probability, and the alternatives to each.

import { byId, element } from "./dom.js";

const popup = byId("alternatives");
const entriesOf = new WeakMap(); // an element to its entries in `logprobs`

function decode(bytes, options) {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes), options);
}

/** Tokens that share a character share an element. One element at a time is a tab stop. */
export class TokenView {
  node = element("div", "tokens");
  #numShown = 0;

  constructor() {
    this.node.role = "group";
    this.node.ariaLabel = "Tokens. The arrow keys move between them.";
    this.node.addEventListener("keydown", (event) => this.#onKey(event));
    this.node.addEventListener("focusin", ({ target }) => {
      this.node.querySelector("[tabindex='0']").tabIndex = -1;
      target.tabIndex = 0;
      showAlternatives(target);
    });
    this.node.addEventListener("focusout", () => showAlternatives(null));
  }

  show(entries, isWhole) {
    for (let end = this.#numShown + 1; end <= entries.length; end++) {
      const group = entries.slice(this.#numShown, end);
      const bytes = group.flatMap((entry) => entry.bytes);
      const endsInCharacter = decode(bytes, { stream: true }) !== decode(bytes);
      if (endsInCharacter && !(isWhole && end === entries.length)) continue;
      const node = element("span", "token", decode(bytes));
      const logprob = group.reduce((sum, entry) => sum + entry.logprob, 0);
      node.style.setProperty("--doubt", (1 - Math.exp(logprob)) ** 2);
      node.tabIndex = this.#numShown ? -1 : 0;
      node.setAttribute("aria-describedby", popup.id);
      entriesOf.set(node, group);
      this.node.append(node);
      this.#numShown = end;
    }
  }

  focus() {
    this.node.querySelector("[tabindex='0']")?.focus();
  }

  #onKey(event) {
    const { target, key } = event;
    const next = {
      ArrowLeft: target.previousSibling,
      ArrowRight: target.nextSibling,
      Home: this.node.firstChild,
      End: this.node.lastChild,
      Enter: target,
      " ": target,
    }[key];
    if (!next) return;
    event.preventDefault();
    next.focus();
    showAlternatives(next);
  }
}

/** A part of a character has no text of its own, so it is spelt in bytes. */
function spell({ token, bytes }) {
  if (!token.includes("\ufffd")) return JSON.stringify(token);
  return bytes.map((byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`).join("");
}

function alternativesTo(entry) {
  const isChosen = (other) => spell(other) === spell(entry) && other.logprob === entry.logprob;
  const unlisted = entry.top_logprobs.some(isChosen) ? [] : [entry];
  return [...entry.top_logprobs, ...unlisted].map((other) => {
    const share = `${(100 * Math.exp(other.logprob)).toFixed(1)}%`;
    const cells = [spell(other), share].map((text) => element("span", "", text));
    const row = element("div", isChosen(other) ? "code chosen" : "code", ...cells);
    row.style.setProperty("--share", share);
    return row;
  });
}

/** Shows the alternatives if `target` is a token, and otherwise hides them. */
function showAlternatives(target) {
  const entries = entriesOf.get(target);
  popup.hidden = !entries;
  if (!entries) return;
  const sections = entries.map((entry, index) => {
    const title = element("p", "note", `Token ${index + 1} of ${entries.length}`);
    return element("section", "", ...(entries.length > 1 ? [title] : []), ...alternativesTo(entry));
  });
  popup.replaceChildren(...sections);
  const { left, top, bottom } = target.getBoundingClientRect();
  const fitsBelow = bottom + popup.offsetHeight + 12 < innerHeight;
  popup.style.left = `${Math.max(8, Math.min(left, innerWidth - popup.offsetWidth - 8))}px`;
  popup.style.top = `${fitsBelow ? bottom + 6 : Math.max(8, top - popup.offsetHeight - 6)}px`;
}

/** Returns whether they were open. */
export function closeAlternatives() {
  const wasOpen = !popup.hidden;
  showAlternatives(null);
  return wasOpen;
}

// Not "pointerover", which also fires when the page moves under a pointer at rest.
for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, ({ target }) => showAlternatives(target));
}
