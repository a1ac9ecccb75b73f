// The IndexedDB database. Version 1 has three stores:
//   conversations  { id, title, updated, leaf }, where `leaf` is the last message that was shown
//   messages       { conversation, id, parent, created, role, content, ... }
//   pictures       { conversation, id, url }
// Each message is a record of its own, so two tabs never write over each other's.

export const VERSION = 1;
export const PARTS = ["messages", "pictures"];

const STORES = ["conversations", ...PARTS];
let opened;

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const rangeOf = (id) => IDBKeyRange.bound([id], [id, []]);

async function open() {
  const request = indexedDB.open("corral", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    for (const part of PARTS) {
      request.result.createObjectStore(part, { keyPath: ["conversation", "id"] });
    }
  };
  const database = await resultOf(request);
  // An open connection would keep a later release, in another tab, from upgrading the database.
  database.onversionchange = database.onclose = () => {
    database.close();
    opened = null;
  };
  return database;
}

async function transact(mode) {
  opened ??= open().catch((error) => {
    opened = null; // The cause, such as a full disk, may be gone by the next try.
    throw error;
  });
  return (await opened).transaction(STORES, mode);
}

/** All of a store's records, or only those of the conversation with this `id`. */
export async function read(store, id) {
  const records = (await transact("readonly")).objectStore(store);
  return resultOf(records.getAll(id && rangeOf(id)));
}

async function inOneStep(work) {
  const transaction = await transact("readwrite");
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
    work((store) => transaction.objectStore(store));
  });
}

/** Only the `fields` that changed are given, so that another tab's change to the rest is kept. */
export const write = ({ id, fields, ...parts }) =>
  inOneStep((store) => {
    store("conversations").get(id).onsuccess = ({ target: { result: stored } }) => {
      if (!stored && !fields.title) return; // Another tab has deleted the conversation.
      store("conversations").put({ ...stored, ...fields, id });
      for (const part of PARTS)
        for (const each of Object.values(parts[part])) store(part).put(each);
    };
  });

export const erase = (id) =>
  inOneStep((store) => {
    store("conversations").delete(id);
    for (const part of PARTS) store(part).delete(rangeOf(id));
  });
