// A reply's figures: how they are measured, and the line that shows them.

import { byId } from "./dom.js";

const CACHE_POLL_MS = 1000;

/** Fills in the figures of one reply. */
export class Stopwatch {
  #sentMs = performance.now();
  #first = null; // { ms, numTokens }
  #polledMs = -Infinity;
  #figures;
  #readCacheUse;

  constructor(figures, readCacheUse) {
    this.#figures = figures;
    this.#readCacheUse = readCacheUse;
  }

  /** The cache's use arrives later, and then `onCacheUse` is called. */
  update(usage, onCacheUse) {
    const ms = performance.now();
    const numTokens = usage.completion_tokens;
    if (!numTokens) return;
    this.#first ??= { ms, numTokens };
    Object.assign(this.#figures, {
      tokensPerS: (1000 * (numTokens - this.#first.numTokens)) / (ms - this.#first.ms),
      firstTokenMs: this.#first.ms - this.#sentMs,
      numCached: usage.prompt_tokens_details.cached_tokens,
      numPrompt: usage.prompt_tokens,
    });
    if (ms - this.#polledMs < CACHE_POLL_MS) return;
    this.#polledMs = ms;
    this.#readCacheUse()
      .catch(() => null)
      .then((share) => {
        this.#figures.cacheUse = share;
        onCacheUse();
      });
  }
}

export function showFigures({ tokensPerS, firstTokenMs, numCached, numPrompt, cacheUse } = {}) {
  const show = (id, value, format) => {
    byId(id).textContent = Number.isFinite(value) ? format(value) : "–";
  };
  show("speed", tokensPerS || null, (rate) => `${rate.toFixed(1)} tokens/s`);
  show("first-token", firstTokenMs, (ms) => `${Math.round(ms)} ms`);
  show("cached", numCached, () => `${numCached} of ${numPrompt} tokens`);
  show("cache-use", cacheUse, (share) => `${(100 * share).toFixed(2)}% in use`);
}
