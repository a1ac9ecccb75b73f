// The settings beside the chat, as the fields of a request.

import { byId } from "../dom.js";
import { remember, remembered, whenChangedElsewhere } from "./kept/preferences.js";
import { modelFor } from "./menus.js";
import { showPane } from "./panes.js";
import { schemaIn, toolsIn } from "./schemas.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
const READERS = { schema: schemaIn, tools: toolsIn };
const object = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const EXAMPLES = {
  schema: object({ answer: { type: "string" }, certain: { type: "boolean" } }),
  tools: [
    {
      type: "function",
      function: {
        name: "get_weather",
        description: "The weather in a city",
        parameters: object({ city: { type: "string" } }),
      },
    },
  ],
};

const form = byId("settings");
const fields = form.elements;
const stateOf = (field) => (field.type === "checkbox" ? "checked" : "value");

restore();
whenChangedElsewhere(restore);
form.oninput = ({ target }) => target.name && changed(target);
for (const name of Object.keys(EXAMPLES)) {
  form.querySelector(`[data-example=${name}]`).onclick = () => {
    fields[name].value = JSON.stringify(EXAMPLES[name], null, 2);
    changed(fields[name]);
  };
}

function restore() {
  const values = remembered();
  for (const field of [...fields].filter(({ name }) => name in values)) {
    field[stateOf(field)] = values[field.name];
    check(field);
  }
}

function changed(field) {
  remember(field.name, field[stateOf(field)]);
  check(field);
}

function read(field) {
  return field.value.trim() ? READERS[field.name](field.value) : undefined;
}

function check(field) {
  if (!(field.name in READERS)) return;
  try {
    read(field);
    field.setCustomValidity("");
  } catch (error) {
    field.setCustomValidity(error.message);
  }
  byId(`${field.name}-problem`).textContent = field.validationMessage;
}

/** If a setting is at fault, brings it into view with the reason. */
export function settingsAreValid() {
  const faulty = form.querySelector(":invalid");
  if (!faulty) return true;
  showPane("settings", true);
  faulty.closest("details")?.setAttribute("open", "");
  return form.reportValidity();
}

export const readsAloud = () => fields.reads_aloud.checked && Boolean(modelFor("speak"));

/** For a reply to a message with this `role`. An empty setting leaves the server's default. */
export function chosenRequest(role) {
  const request = {
    model: modelFor("chat"),
    system: fields.system.value.trim() ? fields.system.value : undefined,
    reasoning_effort: fields.reasoning_effort.value || undefined,
    tools: read(fields.tools),
  };
  for (const name of NUMBERS) if (fields[name].value) request[name] = fields[name].valueAsNumber;
  // After a tool's result the model must be free to answer, or it would call for ever.
  if (request.tools && fields.must_call.checked && role === "user")
    request.tool_choice = "required";
  const schema = read(fields.schema);
  if (schema) {
    request.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  }
  return request;
}
