// Reading a text file as people save it, or saying why it cannot be read.

const SAMPLE_BYTES = 4096;
// Terminals' logs have bells, backspaces, form feeds and escapes, so those are not listed.
const BINARY = /[\0-\x06\x0e-\x19]/;

export async function textOf(file) {
  const bytes = new Uint8Array(await bytesOf(file));
  const encoding = encodingOf(bytes);
  const text = new TextDecoder(encoding).decode(bytes);
  if (text.startsWith("%PDF-")) {
    throw new Error(`${file.name} is a PDF. Attach its text, or its pages as pictures.`);
  }
  if (BINARY.test(text)) throw new Error(`${file.name} is not text in UTF-8 or UTF-16.`);
  try {
    new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${file.name} is not in UTF-8 or UTF-16. Save it as UTF-8.`);
  }
  return text.replace(/\r\n?/g, "\n");
}

export const bytesOf = (file) =>
  file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. It may be a folder, or have been moved.`);
  });

function encodingOf(bytes) {
  if (bytes[0] === 0xff && bytes[1] === 0xfe) return "utf-16le";
  if (bytes[0] === 0xfe && bytes[1] === 0xff) return "utf-16be";
  // Without a byte order mark, UTF-16 shows in the zeros that pad its ASCII on one side.
  const sample = bytes.subarray(0, SAMPLE_BYTES);
  const [even, odd] = [0, 1].map((side) => sample.filter((v, at) => !v && at % 2 === side).length);
  const many = sample.length / 16;
  if (odd > many && even < odd / 8) return "utf-16le";
  return even > many && odd < even / 8 ? "utf-16be" : "utf-8";
}
