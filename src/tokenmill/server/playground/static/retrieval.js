// A way to try a model that embeds, reranks or classifies.

import { api } from "./api.js";
import { attempt, byId, element } from "./dom.js";
import { can, chosenModel } from "./models.js";
import { remember, stored } from "./settings.js";

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
const byScore = (a, b) => b.score - a.score;

// Each `run` gives a caption and rows of { text, score }.
const TASKS = {
  async embed(model, query, texts) {
    const { data } = await api.post("v1/embeddings", { model, input: [query, ...texts] });
    const [first, ...others] = data.map(({ embedding }) => embedding);
    const start = first.slice(0, 3).map((value) => value.toFixed(4));
    return {
      caption: `Cosine similarity to the query, whose ${first.length} values start ${start.join(", ")}`,
      rows: others.map((other, index) => ({ text: texts[index], score: cosine(first, other) })).sort(byScore),
    };
  },
  async rerank(model, query, documents) {
    const { results } = await api.post("v1/rerank", { model, query, documents });
    const row = ({ index, relevance_score }) => ({ text: documents[index], score: relevance_score });
    return { caption: "Relevance to the query", rows: results.map(row) };
  },
  async classify(model, _, texts) {
    const { data } = await api.post("classify", { model, input: texts });
    const row = ({ index, label, probs }) => ({ text: `${label}: ${texts[index]}`, score: Math.max(...probs) });
    return { caption: "The likeliest label, and its probability", rows: data.map(row) };
  },
};

const form = byId("retrieval");
const { query, texts } = form.elements;
let shownModel;

const chosenTask = () => (can("chat") ? undefined : Object.keys(TASKS).find(can));

/** It takes the chat's place if the chosen model cannot chat. */
export function showRetrieval() {
  const task = chosenTask();
  document.body.classList.toggle("retrieving", Boolean(task));
  query.parentElement.hidden = task === "classify";
  if (shownModel !== chosenModel()?.id) byId("results").replaceChildren();
  shownModel = chosenModel()?.id;
}

async function run() {
  const [task, model] = [chosenTask(), chosenModel().id];
  const lines = texts.value.split("\n").filter((line) => line.trim());
  byId("results").replaceChildren();
  if (task !== "classify" && !query.value.trim()) throw new Error("Query: type one first.");
  if (!lines.length) throw new Error("Texts: type at least one.");
  const { caption, rows } = await TASKS[task](model, query.value, lines);
  if (model !== shownModel) return;
  const toRow = ({ text, score }) =>
    element("tr", "", element("td", "code", score.toPrecision(4)), element("td", "", text));
  byId("results").replaceChildren(element("caption", "note", caption), ...rows.map(toRow));
}

for (const field of [query, texts]) {
  field.value = stored[field.name] ?? field.value;
  field.addEventListener("input", () => remember(field.name, field.value));
}
form.addEventListener("submit", () => attempt(run));
