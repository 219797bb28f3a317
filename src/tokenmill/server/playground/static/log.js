// Keeps the page's log in step with a conversation, and scrolled to its end.

import { byId } from "./dom.js";
import { MessageView, ReplyView } from "./turns.js";

const log = byId("log");
const turnsNode = byId("turns");
let shown = []; // { turn, view }
let isFollowing = true;
let lastScrollTop = 0;

/** `resend(turn, text)` sends a message again; `retry(turn)` replaces a reply. */
export function showTurns({ turns, isRunning }, { resend, retry }) {
  let numKept = 0;
  while (numKept < turns.length && shown[numKept]?.turn === turns[numKept]) numKept++;
  for (const { view } of shown.splice(numKept)) view.node.remove();
  for (const turn of turns.slice(numKept)) {
    const view =
      turn.role === "assistant"
        ? new ReplyView(turn, () => retry(turn))
        : new MessageView(turn, (text) => resend(turn, text));
    shown.push({ turn, view });
    turnsNode.append(view.node);
    isFollowing = true;
  }
  const changed = shown.slice(Math.max(0, numKept - 1));
  for (const { turn, view } of changed) view.update(isRunning && turn === turns.at(-1));
}

// Only the reader scrolls up. Growth alone also leaves the end, and must not end the following.
log.addEventListener("scroll", () => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  if (isAtEnd || log.scrollTop < lastScrollTop) isFollowing = isAtEnd;
  lastScrollTop = log.scrollTop;
});
new ResizeObserver(() => {
  if (isFollowing) log.scrollTop = log.scrollHeight;
}).observe(turnsNode);
