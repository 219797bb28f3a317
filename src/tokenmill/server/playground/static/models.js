// The model picker, which follows what the server offers.

import { api } from "./api.js";
import { byId, showError } from "./dom.js";
import { remember, stored } from "./settings.js";

const POLL_MS = 3000;
const NO_MODELS = "No model yet. Run: tokenmill pull OWNER/NAME";
const KEY_NAME = "tokenmill.key";

const select = byId("model");
let models = [];
let problem = null; // why the last listing failed

// Of a model that has never been loaded, the server may not know the tasks or the inputs.
const tasksOf = (model) => model?.tasks ?? ["chat"];

export function chosenModel() {
  const chosen = models.find(({ id }) => id === stored.model);
  return chosen ?? models.find((model) => tasksOf(model).includes("chat")) ?? models[0];
}

export const can = (task) => tasksOf(chosenModel()).includes(task);
export const readsImages = () => chosenModel()?.input_modalities?.includes("image") ?? true;

/** Once it is used, it stays chosen even if the list's order changes. */
export function useModel() {
  const id = chosenModel()?.id;
  if (id) remember("model", id);
  return id;
}

const titleOf = ({ id, loaded }) => (loaded ? id : `${id} (not loaded)`);

function show() {
  const titles = models.map(titleOf);
  if (titles.join("\n") !== [...select.options].map(({ text }) => text).join("\n")) {
    select.replaceChildren(...models.map((model) => new Option(titleOf(model), model.id)));
  }
  const model = chosenModel();
  if (model && select.value !== model.id) select.value = model.id;
  byId("model-name").textContent = model ? titleOf(model) : problem ? "No model" : NO_MODELS;
}

async function list() {
  try {
    models = await api.listModels();
    if (byId("error").textContent === problem?.message) byId("error").hidden = true;
    problem = null;
  } catch (error) {
    showError((problem = error));
  }
}

/** `onChange` is called after each listing, and when another model is chosen. */
export async function watchModels(onChange) {
  const update = () => {
    show();
    onChange();
  };
  const refresh = () => list().then(update);
  const poll = () => document.hidden || problem?.status === 401 || refresh();
  select.addEventListener("change", () => {
    remember("model", select.value);
    update();
  });
  // The key lasts as long as the tab.
  api.key = byId("key").value = sessionStorage.getItem(KEY_NAME) ?? "";
  byId("key-field").hidden = !api.key;
  byId("key").addEventListener("change", ({ target }) => {
    sessionStorage.setItem(KEY_NAME, (api.key = target.value.trim()));
    refresh();
  });
  document.addEventListener("visibilitychange", poll);
  setInterval(poll, POLL_MS);
  await refresh();
}
