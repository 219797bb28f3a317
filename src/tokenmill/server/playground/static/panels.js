// On a narrow screen, the list of chats and the settings open over the log, one at a time.

import { byId } from "./dom.js";

const toggles = ["show-chats", "show-settings"].map(byId);

export function closePanels() {
  for (const toggle of toggles) toggle.ariaExpanded = false;
}

for (const toggle of toggles) {
  toggle.addEventListener("click", () => {
    const wasOpen = toggle.ariaExpanded === "true";
    closePanels();
    toggle.ariaExpanded = !wasOpen;
    if (wasOpen) return;
    const panel = byId(toggle.getAttribute("aria-controls"));
    panel.focus();
  });
}

document.addEventListener("keydown", ({ key }) => {
  const open = toggles.find((toggle) => toggle.ariaExpanded === "true");
  if (key !== "Escape" || !open) return;
  closePanels();
  open.focus();
});
