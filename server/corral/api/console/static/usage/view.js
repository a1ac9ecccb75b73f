// The admin's view of what each key has used, and of every key's batches.

import { lookAtBatches } from "./batches.js";
import { lookAtTokens } from "./tokens.js";

export async function lookAtUsage(signal) {
  await lookAtTokens(signal);
  await lookAtBatches(signal);
}
