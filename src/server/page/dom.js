// Helpers for building the page. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export const countText = (count) => Math.round(count).toLocaleString("en");
export const percentText = (share) => `${Math.floor(100 * share)}%`;
