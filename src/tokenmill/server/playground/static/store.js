// Conversations and unsent drafts, kept in the browser's IndexedDB.

// Of the stored records. A later one must convert the earlier ones in `onupgradeneeded`.
const FORMAT_VERSION = 1;

const otherTabs = new BroadcastChannel("tokenmill");
let opening;

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(storageError(request.error));
  });
}

function storageError(cause) {
  return new Error(`The browser cannot store conversations. ${cause?.message ?? ""}`);
}

function openDatabase() {
  const request = indexedDB.open("tokenmill", FORMAT_VERSION);
  request.onupgradeneeded = () => {
    const conversations = request.result.createObjectStore("conversations", { keyPath: "id" });
    // The list is read from this index alone, without any conversation's tokens.
    conversations.createIndex("list", ["updatedMs", "title"]);
    request.result.createObjectStore("drafts", { keyPath: "id" });
  };
  return result(request);
}

async function table(name, mode) {
  const database = await (opening ??= openDatabase());
  return database.transaction(name, mode).objectStore(name);
}

async function change(name, apply) {
  const records = await table(name, "readwrite");
  apply(records);
  await new Promise((resolve, reject) => {
    records.transaction.oncomplete = resolve;
    records.transaction.onabort = () => reject(storageError(records.transaction.error));
  });
}

export const loadDraft = async (id) => result((await table("drafts")).get(id));
export const saveDraft = (draft) => change("drafts", (drafts) => drafts.put(draft));
export const loadConversation = async (id) => result((await table("conversations")).get(id));

export async function saveConversation(record) {
  await change("conversations", (conversations) => conversations.put(record));
  otherTabs.postMessage(record.id);
}

export async function deleteConversation(id) {
  for (const name of ["conversations", "drafts"]) await change(name, (all) => all.delete(id));
  otherTabs.postMessage(id);
}

/** `{ id, title }` of each, the latest first. */
export async function listConversations() {
  const request = (await table("conversations")).index("list").openKeyCursor(null, "prev");
  const entries = [];
  for (let cursor; (cursor = await result(request)); cursor.continue()) {
    entries.push({ id: cursor.primaryKey, title: cursor.key[1] });
  }
  return entries;
}

export function onChangeInOtherTab(listener) {
  otherTabs.addEventListener("message", ({ data: id }) => listener(id));
}
