// Reading the schema and the tools as people paste them. A mistake is an error that says where.

// A schema with none of these allows anything, so it is most likely something else.
const CONSTRAINING = ["type", "properties", "items", "prefixItems", "enum", "const", "pattern"];
const LISTS = ["anyOf", "oneOf", "allOf", "prefixItems"];
const MAPS = ["properties", "patternProperties", "$defs", "definitions"];
const TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"];

const isObject = (value) => value?.constructor === Object;

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`This is not JSON: ${error.message}`);
  }
}

/** The schema, also if it stands inside a `response_format` or its `{ name, schema }`. */
export function schemaIn(text) {
  let schema = parsed(text);
  for (const wrapper of ["response_format", "json_schema", "schema"]) {
    if (isObject(schema?.[wrapper])) schema = schema[wrapper];
  }
  const keywords = [...CONSTRAINING, ...LISTS, "required", "additionalProperties", "$ref"];
  if (!isObject(schema) || !keywords.some((keyword) => keyword in schema)) {
    throw new Error('This constrains nothing. A schema has a "type", "properties" or the like.');
  }
  check(schema, "schema");
  return schema;
}

/** A list of tools for chat completions, also from one tool or from bare functions. */
export function toolsIn(text) {
  const given = parsed(text);
  const tools = [given?.tools ?? given].flat().map((tool, at) => {
    if (tool?.type === "custom") return tool;
    const { type, input_schema: parameters, ...bare } = tool ?? {};
    const described = bare.function ?? { parameters, ...bare };
    if (typeof described.name !== "string") throw new Error(`Tool ${at + 1} has no "name".`);
    if (described.parameters) check(described.parameters, `${described.name}.parameters`);
    return { type: "function", function: described };
  });
  return tools.length ? tools : undefined;
}

function check(schema, place) {
  if (typeof schema === "boolean") return;
  if (!isObject(schema)) {
    const example = JSON.stringify({ type: TYPES.includes(schema) ? schema : "string" });
    throw new Error(`${place} must be a schema, such as ${example}.`);
  }
  const unknown = [schema.type ?? []].flat().find((type) => !TYPES.includes(type));
  if (unknown !== undefined) {
    throw new Error(`${place}.type is ${JSON.stringify(unknown)}. Use ${TYPES.join(", ")}.`);
  }
  for (const keyword of [...MAPS, ...LISTS]) {
    for (const [name, each] of Object.entries(schema[keyword] ?? {})) {
      check(each, `${place}.${keyword}.${name}`);
    }
  }
  for (const keyword of ["items", "additionalProperties"]) {
    for (const each of [schema[keyword] ?? []].flat()) check(each, `${place}.${keyword}`);
  }
}
