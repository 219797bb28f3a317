// The server's routes. Addresses are relative, so the page also works where the app is mounted.

class ApiError extends Error {
  /** `field` is the part of the body that the server blames, if any. */
  constructor(message, status, field) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

const CHAT = "v1/chat/completions";

class Api {
  key = "";

  async listModels() {
    return (await (await this.#fetch("v1/models")).json()).data;
  }

  async post(path, body) {
    return (await this.#fetch(path, { method: "POST", body: JSON.stringify(body) })).json();
  }

  /** The share of the model's KV cache that is in use, or null if the server does not say. */
  async cacheUse(model) {
    const lines = (await (await this.#fetch("metrics")).text()).split("\n");
    const own = (line) =>
      line.startsWith("vllm:kv_cache_usage_perc{") && line.includes(JSON.stringify(model));
    const line = lines.find(own);
    return line ? Number(line.split(" ").at(-1)) : null;
  }

  async *streamChat(body, signal) {
    const stream_options = { include_usage: true, continuous_usage_stats: true };
    const response = await this.#fetch(CHAT, {
      method: "POST",
      body: JSON.stringify({ ...body, stream: true, stream_options }),
      signal,
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let unfinished = "", read; !(read = await reader.read()).done; ) {
      const frames = (unfinished + read.value).split("\n\n");
      unfinished = frames.pop();
      for (const frame of frames) {
        if (frame.startsWith(":")) continue; // a keep-alive
        if (frame === "data: [DONE]") return;
        const chunk = JSON.parse(frame.slice("data: ".length));
        if (chunk.error) throw new ApiError(chunk.error.message);
        yield chunk;
      }
    }
    throw new ApiError("The server broke off the reply.");
  }

  /** The key itself stays out of the clipboard. */
  asCurl(body) {
    const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    return [
      `curl ${quote(new URL(CHAT, location).href)}`,
      "-H 'Content-Type: application/json'",
      ...(this.key ? ['-H "Authorization: Bearer $TOKENMILL_API_KEY"'] : []),
      `-d ${quote(JSON.stringify(body))}`,
    ].join(" \\\n  ");
  }

  async #fetch(path, options) {
    const headers = { "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new ApiError("The server cannot be reached.");
    });
    if (response.ok) return response;
    const answer = await response.json().catch(() => null);
    const message = answer?.error?.message ?? `The server answered ${response.status}.`;
    throw new ApiError(message, response.status, answer?.error?.param);
  }
}

export const api = new Api();
