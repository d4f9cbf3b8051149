// The conversation and its controls.

import { acceptImages, takeImages } from "./attachments.js";
import { byId } from "./dom.js";
import { Turn } from "./turn.js";

const FOLLOWING_PIXELS = 48; // A reader this near the end is kept there.

let turns = [];
let answering = null; // the AbortController of the answer in progress

function draw(turn) {
  const list = byId("turns");
  const follows = list.scrollHeight - list.scrollTop - list.clientHeight < FOLLOWING_PIXELS;
  turn.draw();
  for (const each of turns) each.part(".retry").hidden = each !== turns.at(-1) || each.running;
  byId("send").textContent = answering ? "Stop" : "Send";
  if (follows) list.scrollTop = list.scrollHeight;
}

async function answerLast() {
  const turn = turns.at(-1);
  const history = turns.slice(0, -1).flatMap((each) => each.history());
  let frame = null;
  const drawSoon = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      draw(turn);
    });
  };
  byId("turns").scrollTop = byId("turns").scrollHeight;
  answering = new AbortController();
  await turn.ask(history, answering.signal, drawSoon);
  answering = null;
  draw(turn);
}

function send() {
  if (answering) return;
  const text = byId("message").value;
  const images = takeImages();
  if (!text.trim() && images.length === 0) return;
  byId("message").value = byId("notice").textContent = "";
  const turn = new Turn(text, images);
  turn.part(".retry").onclick = () => {
    byId("message").focus();
    if (!answering) answerLast();
  };
  turns.push(turn);
  byId("turns").append(turn.node);
  answerLast();
}

export function startChat() {
  acceptImages();
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (answering) answering.abort();
    else send();
  };
  byId("message").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) answering?.abort();
  };
  byId("clear").onclick = () => {
    answering?.abort();
    turns = [];
    byId("turns").replaceChildren();
    byId("message").focus();
  };
}
