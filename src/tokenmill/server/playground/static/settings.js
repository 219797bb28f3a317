// The settings form: it outlasts a reload, and a mistake in it is reported by the field's label.

import { byId } from "./dom.js";

const STORAGE_KEY = "tokenmill.settings.v1";
// The server's names for the parts of a body that differ from the form's.
const FIELD_OF = { response_format: "schema", tool_choice: "require_call" };

const form = byId("settings");
const fields = [...form.elements].filter((field) => field.name);
const valueKey = (field) => (field.type === "checkbox" ? "checked" : "value");
const labelOf = (field) => field.labels[0].querySelector("span").textContent;

export const stored = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};

export function remember(name, value) {
  stored[name] = value;
  localStorage.setItem(STORAGE_KEY, JSON.stringify(stored));
}

export function restoreSettings() {
  for (const field of fields) {
    if (field.name in stored) field[valueKey(field)] = stored[field.name];
    field.addEventListener("input", () => {
      field.ariaInvalid = null;
      remember(field.name, field[valueKey(field)]);
    });
  }
}

function refuse(field, complaint) {
  field.ariaInvalid = true;
  field.scrollIntoView({ block: "nearest" });
  throw new Error(`${labelOf(field)}: ${complaint}`);
}

function read(field) {
  if (!field.checkValidity()) refuse(field, `give ${field.dataset.expects}, or leave it empty.`);
  if (field.type === "checkbox") return field.checked;
  if (!field.value.trim()) return undefined;
  if (field.dataset.expects) return Number(field.value);
  if (!("json" in field.dataset)) return field.value;
  try {
    return JSON.parse(field.value);
  } catch (error) {
    return refuse(field, `this is not valid JSON. ${error.message}`);
  }
}

/** By name. An empty field is undefined. */
export function readSettings() {
  return Object.fromEntries(fields.map((field) => [field.name, read(field)]));
}

/** A server's error, after the label of the setting that it blames. */
export function explain({ message, field: name }) {
  const field = fields.find((each) => each.name === (FIELD_OF[name] ?? name));
  return field ? `${labelOf(field)}: ${message}` : message;
}
