// The images that wait to go with the next message.

import { byId, element } from "./dom.js";

// As base64, this much still fits the server's limit of 32 MiB for a request.
const MAX_IMAGE_BYTES = 20 << 20;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function attach(file) {
  if (!file.type.startsWith("image/")) {
    throw new Error(`${file.name} is not an image. Paste its text instead.`);
  }
  if (file.size > MAX_IMAGE_BYTES) {
    throw new Error(`${file.name} is larger than ${MAX_IMAGE_BYTES >> 20} MiB. Scale it down.`);
  }
  const image = element("img", { src: await dataUrl(file), alt: file.name });
  const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
  const item = byId("attached").appendChild(element("li", {}, image, remove));
  remove.onclick = () => {
    item.remove();
    byId("message").focus();
  };
}

async function attachAll(files) {
  byId("notice").textContent = "";
  for (const file of [...files]) {
    await attach(file).catch((error) => (byId("notice").textContent = error.message));
  }
}

// Returns their data URLs, and empties the list.
export function takeImages() {
  const urls = [...byId("attached").querySelectorAll("img")].map((image) => image.src);
  byId("attached").replaceChildren();
  return urls;
}

export function acceptImages() {
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = async ({ target }) => {
    await attachAll(target.files);
    target.value = "";
    byId("message").focus();
  };
  const take = (event, { files }) => {
    if (files.length === 0) return;
    event.preventDefault();
    attachAll(files);
  };
  // A spreadsheet copies its cells both as text and as a picture, and the text is what is meant.
  document.onpaste = (event) => {
    if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData);
  };
  document.ondrop = (event) => take(event, event.dataTransfer);
  document.ondragover = (event) => event.preventDefault();
}
