// A message, and the model's answer to it.

import { streamChat } from "./api.js";
import { countText, element, fromTemplate, percentText } from "./dom.js";
import { showMarkdown } from "./markdown.js";

export class Turn {
  // `images` are data URLs.
  constructor(text, images) {
    Object.assign(this, { text, images, node: fromTemplate("turn") });
    this.part(".question p").textContent = text;
    this.part(".images").append(...images.map((src) => element("img", { src, alt: "Your image" })));
    this.reset();
  }

  part(selector) {
    return this.node.querySelector(selector);
  }

  reset() {
    Object.assign(this, { answer: "", reasoning: "", error: "", ending: "", usage: null });
    this.first = this.last = null; // the time and the count of tokens
  }

  question() {
    const parts = this.images.map((url) => ({ type: "image_url", image_url: { url } }));
    if (this.text) parts.push({ type: "text", text: this.text });
    return { role: "user", content: this.images.length > 0 ? parts : this.text };
  }

  // For later turns. A message that was refused would have them all refused.
  history() {
    if (this.error && !this.answer) return [];
    const reasoning = this.reasoning && { reasoning: this.reasoning };
    return [this.question(), { role: "assistant", content: this.answer, ...reasoning }];
  }

  // Calls `changed` whenever there is more to draw.
  async ask(history, signal, changed) {
    this.reset();
    this.start = performance.now();
    this.running = true;
    changed();
    try {
      for await (const chunk of streamChat([...history, this.question()], signal)) {
        this.add(chunk);
        changed();
      }
    } catch (error) {
      if (signal.aborted) this.ending = "stopped";
      else this.error = error.message;
    }
    this.running = false;
  }

  add({ choices: [choice], usage }) {
    this.answer += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning ?? "";
    if (choice?.finish_reason === "length") this.ending = "cut off at the limit of tokens";
    this.usage = usage ?? this.usage;
    if (usage?.completion_tokens > (this.last?.tokens ?? 0)) {
      this.last = { time: performance.now(), tokens: usage.completion_tokens };
      this.first ??= this.last;
    }
  }

  figures() {
    const { first, last, usage } = this;
    if (!first) return this.running ? ["reading the prompt"] : [this.ending];
    const seconds = (last.time - first.time) / 1000;
    const cached = usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens;
    return [
      `${countText(last.tokens)} token${last.tokens === 1 ? "" : "s"}`,
      seconds > 0 && `${((last.tokens - first.tokens) / seconds).toFixed(1)} tokens/s`,
      `first in ${((first.time - this.start) / 1000).toFixed(2)} s`,
      `${percentText(cached)} of ${countText(usage.prompt_tokens)} cached`,
      this.ending,
    ];
  }

  draw() {
    this.node.ariaBusy = String(this.running);
    this.part(".reasoning").hidden = !this.reasoning;
    this.part("summary").textContent = this.running && !this.answer ? "Reasoning…" : "Reasoning";
    this.part(".reasoning div").textContent = this.reasoning;
    showMarkdown(this.part(".answer"), this.answer);
    this.part(".error").textContent = this.error;
    this.part(".figures").textContent = this.figures().filter(Boolean).join(" · ");
  }
}
