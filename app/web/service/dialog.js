import { h } from "../common/dom.js";

/** Shows a modal form. Gives a promise of whether the user chose its `action`, and not Cancel or Escape. */
export function confirmed(title, content, action) {
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const buttons = h("div.actions", cancel, h("button.primary", { value: "yes" }, action));
  const dialog = h(
    "dialog",
    { "aria-label": title },
    h("form", { method: "dialog" }, h("h2", title), content, buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
