// The settings beside the chat, as the fields of a request.

import { byId } from "../dom.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];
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
const toggle = byId("show-settings");

toggle.onclick = () => (toggle.ariaExpanded = toggle.ariaExpanded !== "true");
for (const name of Object.keys(EXAMPLES)) {
  fields[name].oninput = () => checkJson(fields[name]);
  form.querySelector(`[data-example=${name}]`).onclick = () => {
    fields[name].value = JSON.stringify(EXAMPLES[name], null, 2);
    checkJson(fields[name]);
  };
}

/** If a setting is at fault, brings it into view with the reason. */
export function settingsAreValid() {
  const faulty = form.querySelector(":invalid");
  if (!faulty) return true;
  toggle.ariaExpanded = true;
  faulty.closest("details")?.setAttribute("open", "");
  return form.reportValidity();
}

/** A setting that was left empty is not sent, so the server's default holds. */
export function requestBody(conversation) {
  const system = fields.system.value.trim() && { role: "system", content: fields.system.value };
  const body = {
    model: byId("chat-model").value || undefined,
    messages: system ? [system, ...conversation] : conversation,
    stream: true,
    reasoning_effort: fields.reasoning_effort.value || undefined,
    tools: parsed(fields.tools),
  };
  for (const name of NUMBERS) if (fields[name].value) body[name] = fields[name].valueAsNumber;
  // After a tool's result the model must be free to answer, or it would call for ever.
  if (body.tools && fields.must_call.checked && conversation.at(-1).role === "user") {
    body.tool_choice = "required";
  }
  const schema = parsed(fields.schema);
  if (schema !== undefined) {
    body.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  }
  return body;
}

const parsed = (field) => (field.value.trim() ? JSON.parse(field.value) : undefined);

function checkJson(field) {
  try {
    parsed(field);
    field.setCustomValidity("");
  } catch (error) {
    field.setCustomValidity(`This is not JSON: ${error.message}`);
  }
}
