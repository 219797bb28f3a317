// The line of live figures under the conversation.

import { byId } from "./dom.js";

const CACHE_POLL_MS = 1000;

/** Lasts for one reply. */
export class Figures {
  #sentMs = performance.now();
  #first = null; // { ms, numTokens }
  #polledMs = -Infinity;
  #readCacheUse;

  constructor(readCacheUse) {
    this.#readCacheUse = readCacheUse;
  }

  update(usage) {
    const ms = performance.now();
    const numTokens = usage.completion_tokens;
    if (!numTokens) return;
    this.#first ??= { ms, numTokens };
    const rate = (1000 * (numTokens - this.#first.numTokens)) / (ms - this.#first.ms);
    byId("speed").textContent = rate > 0 && isFinite(rate) ? `${rate.toFixed(1)} tokens/s` : "–";
    byId("first-token").textContent = `${Math.round(this.#first.ms - this.#sentMs)} ms`;
    byId("cached").textContent =
      `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} tokens`;
    if (ms - this.#polledMs < CACHE_POLL_MS) return;
    this.#polledMs = ms;
    const show = (share) => {
      byId("cache-use").textContent = share === null ? "–" : `${(100 * share).toFixed(2)}% in use`;
    };
    this.#readCacheUse().then(show, () => show(null));
  }
}
