// The message being written, with its images. Each conversation keeps its own draft.

import { attempt, button, byId, element, showError, thumbnail } from "./dom.js";
import { loadDraft, saveDraft } from "./store.js";

const input = byId("message");
let draftId;
let images = [];

export const readDraft = () => ({ text: input.value, images });

function show(draft) {
  input.value = draft.text;
  images = draft.images;
  const attachment = (image) => {
    const remove = button("×", "remove", () => {
      setImages(images.filter((other) => other !== image));
      input.focus();
    });
    remove.ariaLabel = "Remove this image";
    return element("div", "attachment", thumbnail(image), remove);
  };
  byId("attachments").replaceChildren(...images.map(attachment));
}

function save() {
  saveDraft({ id: draftId, ...readDraft() }).catch(showError);
}

function setImages(all) {
  show({ text: input.value, images: all });
  save();
}

export function clearDraft() {
  input.value = "";
  setImages([]);
}

/** What is typed while the draft is being read stays, after it. */
export async function openDraft(id) {
  if (id === draftId) return;
  if (draftId !== undefined) show({ text: "", images: [] });
  draftId = id;
  const draft = await loadDraft(id);
  if (draft && id === draftId) show({ text: draft.text + input.value, images: draft.images });
}

async function attach(files) {
  const other = files.find((file) => !file.type.startsWith("image/"));
  if (other) throw new Error(`${other.name} is not an image. Attach PNG, JPEG, WebP or GIF.`);
  // Copies, so that the conversation does not depend on the files staying where they are.
  const copy = async (file) => new Blob([await file.arrayBuffer()], { type: file.type });
  const copies = await Promise.all(files.map(copy));
  setImages([...images, ...copies]);
}

function attachFrom(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attempt(() => attach([...files]));
}

input.addEventListener("input", save);
input.addEventListener("paste", (event) => {
  // Office programs put a picture of the copied text beside the text.
  if (!event.clipboardData.types.includes("text/plain")) attachFrom(event, event.clipboardData);
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => attachFrom(event, event.dataTransfer));
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", (event) => {
  attachFrom(event, event.target);
  event.target.value = "";
});
