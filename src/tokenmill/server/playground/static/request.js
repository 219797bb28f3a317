// Turns the settings and the conversation into a request's body.

export function buildRequest(form, history) {
  const invalid = [...form.elements].find((field) => !field.checkValidity());
  if (invalid) throw new Error(`${invalid.name}: ${invalid.validationMessage}`);
  const settings = Object.fromEntries(new FormData(form));
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const body = { model: settings.model, messages: [...system, ...history] };
  for (const name of ["temperature", "top_p", "max_tokens", "seed"]) {
    if (settings[name]) body[name] = Number(settings[name]);
  }
  if (settings.logprobs) Object.assign(body, { logprobs: true, top_logprobs: 5 });
  if (settings.schema.trim()) {
    const schema = parse("The JSON schema", settings.schema);
    body.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  }
  if (settings.tools.trim()) {
    body.tools = parse("The list of tools", settings.tools);
    // After a result the model must be free to answer.
    if (settings.require_call && history.at(-1)?.role !== "tool") body.tool_choice = "required";
  }
  return body;
}

function parse(what, text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${what} is not valid JSON. ${error.message}`);
  }
}
