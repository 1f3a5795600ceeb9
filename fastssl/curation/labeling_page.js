// The script of labeling_page.html. Jinja inlines it, so it must contain neither Jinja's delimiters nor a script tag.

const SHORTCUT_KEYS = [..."1234567890"];
const MAX_UNDO_COUNT = 1000;
const HUE_STEP = 137.5; // the golden angle, in degrees, which keeps any number of consecutive hues apart

const getElement = (id) => document.getElementById(id);
const selection = JSON.parse(getElement("selection").textContent);
const imageList = getElement("images");
const classInput = getElement("class-name");
const figures = [...imageList.children];

// `state` is replaced and never mutated, so the undo stack can hold earlier values.
let state = {
  labels: figures.map(() => ""),
  classes: [], // each has a `name` and a shortcut `key`, which is empty once all keys are assigned
  index: 0, // of the current image
};
let savedLabels = state.labels;
const undoStack = [];

// CSV output

const matchesFully = (pattern, text) => new RegExp(`^(?:${pattern})$`, "i").test(text);

/** Equivalent to `escape_label` in spreadsheets.py. */
function escapeLabel(label) {
  const { formula, numberOrDate, plainNumber } = selection.patterns;
  const isFormula = new RegExp(`^${formula}`).test(label) && !matchesFully(plainNumber, label);
  return isFormula || (label.startsWith("'") && matchesFully(numberOrDate, label)) ? `'${label}` : label;
}

/** Equivalent to `CsvWriter.write`, including the byte-order mark. */
function formatTable() {
  const quoteCell = (cell) => (/[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const rows = selection.rows.map((row, i) => row.with(selection.labelColumn, escapeLabel(state.labels[i] ?? "")));
  const text = [selection.header, ...rows].map((row) => `${row.map(quoteCell).join(",")}\r\n`).join("");
  return /\P{ASCII}/u.test(text) ? `\ufeff${text}` : text;
}

function saveTable() {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([formatTable()], { type: "text/csv" }));
  link.download = selection.fileName;
  link.click();
  savedLabels = state.labels;
  setState({});
}

const hasUnsavedLabels = () => state.labels.some((label, index) => label !== savedLabels[index]);

// Classes

/** Names with equal keys are one class, as in `normalize_spellings` in spreadsheets.py. */
function getSpellingKey(name) {
  return [...name].length > 1 ? name.normalize("NFKC").toUpperCase().toLowerCase().replace(/\.$/, "") : name;
}

function findClass(name, classes = state.classes) {
  const spellingKey = getSpellingKey(name);
  return classes.find((item) => item.name === name) ?? classes.find((item) => getSpellingKey(item.name) === spellingKey);
}

/** Return `classes` with `name` appended if it is absent. A name that is an unassigned digit gets that key. */
function addClass(classes, name) {
  if (classes.some((item) => item.name === name)) return classes;
  const freeKeys = SHORTCUT_KEYS.filter((key) => classes.every((item) => item.key !== key));
  return [...classes, { name, key: freeKeys.includes(name) ? name : (freeKeys[0] ?? "") }];
}

const normalizeName = (text) => text.normalize("NFC").replaceAll("\u00a0", " ").trim();

/** Return whether `name` is valid. fastssl rejects a table that has a list in its label column. */
function validateName(name) {
  const isList = name.includes("|") || matchesFully(selection.patterns.listLiteral, name);
  if (isList) getElement("error").textContent = `“${name}” is read as a list: expected one class name, without | or [ ].`;
  return Boolean(name) && !isList;
}

// State

function restoreState() {
  try {
    const stored = JSON.parse(localStorage.getItem(selection.storageKey));
    if (stored) ({ state, savedLabels } = stored);
  } catch {
    getElement("storage-error").hidden = false;
  }
  const names = selection.classes.toSorted(new Intl.Collator("en", { numeric: true }).compare);
  state = { ...state, classes: names.reduce(addClass, state.classes) };
}

function setState(changes) {
  state = { ...state, ...changes };
  try {
    localStorage.setItem(selection.storageKey, JSON.stringify({ state, savedLabels }));
  } catch {
    getElement("storage-error").hidden = false;
  }
  classInput.value = getElement("error").textContent = "";
  renderPage();
  imageList.focus();
}

function applyEdit(changes) {
  if (undoStack.push(state) > MAX_UNDO_COUNT) undoStack.shift();
  setState(changes);
}

// Actions

function moveTo(index) {
  setState({ index: Math.max(0, Math.min(index, figures.length - 1)) });
}

/** Return the first index after the current one whose label is empty, wrapping around, or else the current one. */
function findUnlabeledIndex(labels) {
  return [labels.indexOf("", state.index + 1), labels.indexOf(""), state.index].find((index) => index >= 0);
}

function assignLabel(name) {
  const labels = state.labels.with(state.index, name);
  const index = state.index + 1 < figures.length ? state.index + 1 : findUnlabeledIndex(labels);
  applyEdit({ labels, index, classes: addClass(state.classes, name) });
}

function clearLabel() {
  if (state.labels[state.index]) applyEdit({ labels: state.labels.with(state.index, "") });
}

function undoEdit() {
  if (undoStack.length) setState(undoStack.pop());
}

/** Rename the current image's class in all images. If the new name exists, merge the two classes. */
function renameClass() {
  const oldName = state.labels[state.index];
  const typedName = oldName && normalizeName(prompt(`Rename the class “${oldName}” to:`, oldName) ?? "");
  if (!validateName(typedName)) return;
  const otherClasses = state.classes.filter((item) => item.name !== oldName);
  const existingClass = findClass(typedName, otherClasses);
  const name = existingClass?.name ?? typedName;
  const renamedClasses = state.classes.map((item) => (item.name === oldName ? { ...item, name } : item));
  const labels = state.labels.map((label) => (label === oldName ? name : label));
  applyEdit({ labels, classes: existingClass ? otherClasses : renamedClasses });
}

function setEnlarged(isEnlarged) {
  imageList.classList.toggle("enlarged", isEnlarged);
  getElement("enlarge").ariaPressed = isEnlarged;
  setState({});
}

const toggleEnlarged = () => setEnlarged(!imageList.classList.contains("enlarged"));
const moveToUnlabeled = () => moveTo(findUnlabeledIndex(state.labels));
const countColumns = () => getComputedStyle(imageList).gridTemplateColumns.split(" ").length;

// Rendering

/** Show the classes that contain the text of `classInput`. */
function renderClasses() {
  const typedName = normalizeName(classInput.value);
  const labelsByClass = Map.groupBy(state.labels, (label) => label);
  const buttons = state.classes.flatMap(({ name, key }, classIndex) => {
    if (!name.toLowerCase().includes(typedName.toLowerCase())) return [];
    const button = getElement("class-button").content.firstChild.cloneNode(true);
    const texts = [key, name, labelsByClass.get(name)?.length ?? 0];
    texts.forEach((text, index) => (button.children[index].textContent = text));
    button.style.setProperty("--hue", classIndex * HUE_STEP);
    button.ariaPressed = name === state.labels[state.index];
    button.onclick = () => assignLabel(name);
    return [button];
  });
  getElement("classes").replaceChildren(...buttons);
  let hint = "Type a class name and press Enter to label the outlined image.";
  if (typedName) {
    const existingClass = findClass(typedName);
    hint = existingClass ? `Enter assigns “${existingClass.name}”.` : `Enter adds the class “${typedName}”.`;
    if (buttons.length) hint += " Tab moves to the matching classes.";
  } else if (buttons.length) {
    hint = "Click a class or press its number to label the outlined image. Arrow keys move.";
  }
  getElement("class-hint").textContent = hint;
}

function renderImages() {
  const hues = new Map(state.classes.map(({ name }, classIndex) => [name, String(classIndex * HUE_STEP)]));
  figures.forEach((figure, index) => {
    // Unchanged values are not assigned, since that would invalidate the layout of every figure.
    const [caption, label] = [figure.querySelector("b"), state.labels[index]];
    const [hue, isSelected] = [hues.get(label) ?? "", String(index === state.index)];
    if (caption.textContent !== label) caption.textContent = label;
    if (caption.style.getPropertyValue("--hue") !== hue) caption.style.setProperty("--hue", hue);
    if (figure.ariaSelected !== isSelected) figure.ariaSelected = isSelected;
  });
  imageList.setAttribute("aria-activedescendant", figures[state.index].id);
}

function renderPage() {
  renderImages();
  renderClasses();
  const labeledCount = state.labels.filter(Boolean).length;
  const counts = [labeledCount, figures.length].map((count) => count.toLocaleString("en"));
  getElement("progress").value = labeledCount;
  getElement("progress-text").textContent = `${counts.join(" of ")} labelled`;
  const savedText = labeledCount ? "Downloaded. Pass the file to fastssl predict as --labelled." : "No labels to save.";
  getElement("save-status").textContent = hasUnsavedLabels() ? "Unsaved changes." : savedText;
  getElement("undo").disabled = !undoStack.length;
  getElement("clear").disabled = getElement("rename").disabled = !state.labels[state.index];
  getElement("skip").disabled = labeledCount === figures.length;
  figures[state.index].scrollIntoView({ block: "nearest" });
}

// Events

const IMAGE_LIST_ACTIONS = {
  ArrowLeft: () => moveTo(state.index - 1),
  ArrowRight: (event) => (event.shiftKey ? moveToUnlabeled() : moveTo(state.index + 1)),
  ArrowUp: () => moveTo(state.index - countColumns()),
  ArrowDown: () => moveTo(state.index + countColumns()),
  Home: () => moveTo(0),
  End: () => moveTo(Infinity),
  Delete: clearLabel,
  Backspace: clearLabel,
  F2: renameClass,
  Escape: () => setEnlarged(false),
  Enter: () => classInput.focus(),
  " ": toggleEnlarged,
};

function submitClassName() {
  const name = normalizeName(classInput.value);
  if (validateName(name)) assignLabel(findClass(name)?.name ?? name);
}

/** Return the function that handles a keydown `event`, or undefined to keep the browser's default action. */
function findKeyAction(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey) {
    // With a non-Latin layout, shortcuts go by the physical key.
    const letter = (/^\p{ASCII}$/u.test(key) ? key : event.code.replace("Key", "")).toLowerCase();
    if (event.altKey || event.shiftKey) return;
    return { s: saveTable, z: classInput.value ? undefined : undoEdit }[letter];
  }
  if (event.altKey || event.isComposing) return;
  if (target === classInput) return { Enter: submitClassName, Escape: () => setState({}) }[key];
  if (target instanceof HTMLButtonElement && [" ", "Enter"].includes(key)) return;
  if (SHORTCUT_KEYS.includes(key)) {
    const shortcutClass = state.classes.find((item) => item.key === key);
    // Auto-repeat would label images that the user has not seen.
    if (shortcutClass) return () => event.repeat || assignLabel(shortcutClass.name);
  }
  if (key.length === 1 && key !== " ") classInput.focus(); // the default action then inserts the character
  return IMAGE_LIST_ACTIONS[key];
}

addEventListener("keydown", (event) => {
  const action = findKeyAction(event);
  if (!action) return;
  event.preventDefault();
  action(event);
});
addEventListener("beforeunload", (event) => {
  if (hasUnsavedLabels()) event.preventDefault();
});
// Another tab has changed the same selection. Without this, each tab would overwrite the other's labels.
addEventListener("storage", (event) => {
  if (event.key !== selection.storageKey) return;
  restoreState();
  undoStack.length = 0;
  renderPage();
});
classInput.oninput = renderClasses;
figures.forEach((figure, index) => {
  figure.onclick = () => moveTo(index);
  figure.ondblclick = toggleEnlarged;
});
getElement("enlarge").onclick = toggleEnlarged;
getElement("clear").onclick = clearLabel;
getElement("undo").onclick = undoEdit;
getElement("rename").onclick = renameClass;
getElement("skip").onclick = moveToUnlabeled;
getElement("save").onclick = saveTable;

restoreState();
renderPage();
imageList.focus();
