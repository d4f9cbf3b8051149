import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { startMonitor } from "./monitor.js";

// A narrow screen shows either the chat or the server.
byId("switch").onclick = () => {
  byId("switch").ariaPressed = String(document.body.classList.toggle("shows-server"));
};

startChat();
startMonitor();
