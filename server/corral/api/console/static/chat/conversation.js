// A conversation is a tree of messages. An edit or a retry is a sibling, so nothing is replaced.
//
// Every message has `id`, `parent`, `created` and `role`. The rest depends on the role:
//   user       content, files: [{ name, text } or { name, picture }]
//   tool       results: [{ id, content }]
//   assistant  content, reasoning, calls: [{ id, type, name, text }], warnings, request, timings,
//              and once it has ended: ending, error

import { isLost, newId, save } from "./kept/store.js";

const TITLE_CHARACTERS = 60;

export class Conversation {
  #messages = new Map();
  #pictures = new Map();
  #children = new Map();
  #leaf;

  /** `stored` is what the store loaded, unless the conversation is new. */
  constructor(stored) {
    this.id = stored?.id ?? newId();
    this.#leaf = stored?.leaf;
    if (stored) this.merge(stored);
  }

  get isEmpty() {
    return this.#messages.size === 0;
  }

  /** Takes up what another tab has written. A reply that has ended never changes. */
  merge({ messages, pictures }, running) {
    for (const picture of pictures) this.#pictures.set(picture.id, picture.url);
    for (const message of messages) {
      const known = this.#messages.get(message.id);
      if (!known) this.#messages.set(message.id, message);
      else if (known !== running && !known.ending) Object.assign(known, message);
    }
    this.#index();
  }

  #index() {
    const inOrder = [...this.#messages.values()].sort((a, b) => a.created - b.created);
    this.#children = Map.groupBy(inOrder, (message) => message.parent);
  }

  /** The messages that are shown: those up to the chosen one, and then the latest at each turn. */
  get path() {
    const path = this.upTo(this.#leaf);
    for (let next; (next = this.#children.get(path.at(-1)?.id ?? null)?.at(-1));) path.push(next);
    return path;
  }

  upTo(id) {
    const path = [];
    for (let each; (each = this.#messages.get(id)); id = each.parent) path.push(each);
    return path.reverse();
  }

  versionsOf = (message) => this.#children.get(message.parent);

  pictureUrl = (id) => this.#pictures.get(id);

  choose(message) {
    this.#leaf = message.id;
    save(this.id, { fields: { leaf: message.id } });
  }

  /** Keeps a draft's pictures apart, so that edits share them and a search need not read them. */
  filed(files) {
    const filed = files.map(({ name, text, url }) =>
      url ? { name, picture: newId() } : { name, text },
    );
    filed.forEach(({ picture }, at) => picture && this.#pictures.set(picture, files[at].url));
    return filed;
  }

  /** Shows a new message after the one whose id is `parent`. It is not yet kept. */
  add(parent, fields) {
    // A clock may be coarse or be set back, and the order of messages must not depend on that.
    const before = [this.#messages.get(parent), this.#children.get(parent)?.at(-1)];
    const created = Math.max(Date.now(), ...before.map((each) => (each?.created ?? 0) + 1));
    const message = { ...fields, conversation: this.id, id: newId(), parent, created };
    this.#messages.set(message.id, message);
    this.#leaf = message.id;
    this.#index();
    return message;
  }

  /** Takes back a message that was never kept, and shows `instead`. */
  withdraw(message, instead) {
    this.#messages.delete(message.id);
    this.#leaf = instead.id;
    this.#index();
  }

  keep(message, delay) {
    const fields = { updated: Date.now(), leaf: this.#leaf };
    if (this.#messages.size === 1) fields.title = titleOf(message);
    this.#save(fields, [message], delay);
  }

  /** The browser may have cleared the site's data while this conversation stayed on the page. */
  async keepAgainIfLost() {
    const [messages, title] = [[...this.#messages.values()], titleOf(this.path[0])];
    if (await isLost(this.id)) this.#save({ title, updated: Date.now() }, messages);
  }

  #save(fields, messages, delay) {
    const pictures = messages
      .flatMap((message) => message.files ?? [])
      .filter((file) => file.picture)
      .map(({ picture: id }) => ({ conversation: this.id, id, url: this.pictureUrl(id) }));
    save(this.id, { fields, messages, pictures }, delay);
  }
}

function titleOf({ content, files }) {
  const words = content.trim().replace(/\s+/g, " ") || (files?.[0]?.name ?? "Untitled");
  const start = [...words.slice(0, 2 * TITLE_CHARACTERS)].slice(0, TITLE_CHARACTERS).join("");
  return start === words ? words : `${start}…`;
}
