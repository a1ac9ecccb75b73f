// A request as a command for a POSIX shell.

import { copyButton } from "./copy.js";
import { storedKey } from "./keys.js";

// What JSON leaves bare, but a terminal may act on or not show.
const UNSEEN = /[\u007f-\u009f\u200b-\u200f\u2028-\u202e\u2066-\u2069\ufeff]/g;

const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export const curlButton = (path, body) => copyButton("Copy as curl", () => curlCommand(path, body));

// The body is a quoted here-document. The shell expands nothing in it, no line of JSON can spell
// its end, and unlike an argument it may be as long as a picture.
export function curlCommand(path, body) {
  const options = [
    `curl ${body.stream ? "-N " : ""}${quoted(new URL(path, document.baseURI).href)}`,
    "-H 'Content-Type: application/json'",
    storedKey("api") && '-H "Authorization: Bearer $CORRAL_API_KEY"',
    "--data-binary @- <<'JSON'",
  ];
  const json = JSON.stringify(body, null, 2).replace(UNSEEN, escaped);
  return `${options.filter(Boolean).join(" \\\n  ")}\n${json}\nJSON\n`;
}
