// Content enters the page through here as text. Only markdown.js adds markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** Runs an action and shows its error, if it has one. */
export async function attempt(action) {
  byId("error").hidden = true;
  try {
    await action();
  } catch (error) {
    showError(error);
  }
}

export function showError(error) {
  byId("error").textContent = error.message;
  byId("error").hidden = false;
  if (error.status === 401) byId("key-field").hidden = false;
}

/** A double click counts once, since the first may put another button under the pointer. */
export function button(label, className, action) {
  const node = element("button", className, label);
  node.type = "button";
  node.addEventListener("click", ({ detail }) => detail > 1 || attempt(action));
  return node;
}

export function copyButton(readText) {
  const node = button("Copy", "copy", async () => {
    if (!navigator.clipboard) {
      throw new Error("A page can copy only over HTTPS or on localhost. Select the text instead.");
    }
    await navigator.clipboard.writeText(readText());
    node.textContent = "Copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return node;
}

/** Enter submits, and Shift+Enter starts a new line. */
export function onEnter(textarea, action) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    attempt(action);
  });
}

export function thumbnail(blob) {
  const image = element("img", "thumbnail");
  image.alt = "An attached image";
  image.src = URL.createObjectURL(blob);
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  return image;
}
