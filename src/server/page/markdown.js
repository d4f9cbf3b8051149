// Shows a model's Markdown. markdown-it only parses: elements are made here from its tokens, with
// no attribute but those below, so the text is never read as HTML and can load nothing.

import { element } from "./dom.js";

const parser = markdownit({ html: false, breaks: true });
const ALIGNMENTS = { "text-align:center": "center", "text-align:right": "right" };

// Any other address stays text, and so does one that would lead into this server.
function link(address, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return element("span", {}, ...children);
  const properties = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return element("a", properties, ...children);
}

function codeBlock(token) {
  const code = element("code", {}, token.content.replace(/\n$/, ""));
  const copy = element("button", { type: "button" }, "Copy");
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      copy.textContent = "Copied";
    } catch {
      // Over plain HTTP, only a page on this machine may use the clipboard.
      getSelection().selectAllChildren(code);
      copy.textContent = "Selected";
    }
  };
  const language = element("span", {}, token.info.trim().split(/\s/)[0]);
  const bar = element("div", {}, language, copy);
  return element("div", { className: "code" }, bar, element("pre", { tabIndex: 0 }, code));
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const made = element(token.tag);
  if (token.attrGet("start") !== null) made.start = token.attrGet("start");
  if (token.attrGet("style") in ALIGNMENTS) made.className = ALIGNMENTS[token.attrGet("style")];
  return made;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return element("code", {}, token.content);
    case "image":
      return link(token.attrGet("src"), `[image: ${token.content || token.attrGet("src")}]`);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    default:
      return token.content;
  }
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens.filter((each) => !each.hidden)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

// Blocks that have not changed stay, and so keep the reader's selection while an answer grows.
export function showMarkdown(target, text) {
  const [old, fresh] = [[...target.childNodes], [...build(parser.parse(text, {})).childNodes]];
  fresh.forEach((block, index) => {
    if (!old[index]) target.append(block);
    else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
  });
  for (const block of old.slice(fresh.length)) block.remove();
}
