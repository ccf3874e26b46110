// The report's label store: keeps records in localStorage, and exports them as labels.csv.
// It follows the rules of inputs/label_records.py.
{
  const { storageKey, classes, predictions, images, suggestedRows, learntLabels, savedRecords, formulaPattern } = JSON.parse(getElement("payload").textContent);
  const saveButton = getElement("save");
  const skippedRows = new Set();
  // From fingerprint to { path, label, history, isSaved }. It may include images that only an earlier report showed.
  let records = {};
  let isStorageAvailable = true;

  const formatVersion = (label) => (label ?? "").replaceAll("|", "/");
  const getLabel = (fingerprint) => (fingerprint in records ? records[fingerprint].label : learntLabels[fingerprint]) ?? null;
  const differsFromModel = ([fingerprint, { label }]) => label !== (learntLabels[fingerprint] ?? null);
  const listExports = () => Object.entries(records).filter((entry) => entry[1].label !== null || entry[1].isSaved || differsFromModel(entry));

  function extendHistory(history, ...labels) {
    return labels.map(formatVersion).reduce((names, name) => (name === (names.at(-1) ?? "") ? names : [...names, name]), history);
  }

  // A stored answer gives way to a label in labels.csv or in the model that it did not know of.
  function mergeKnownLabels() {
    const overridden = [];
    function overrideRecord(fingerprint, record) {
      if (fingerprint in records && records[fingerprint].label !== record.label) overridden.push(record.path);
      records[fingerprint] = record;
    }
    for (const [fingerprint, saved] of Object.entries(savedRecords)) {
      if (!saved.history.every((name, index) => name === records[fingerprint]?.history[index])) overrideRecord(fingerprint, saved);
    }
    for (const [fingerprint, record] of Object.entries(records)) {
      const label = learntLabels[fingerprint];
      if (label === undefined || record.history.includes(formatVersion(label))) continue;
      overrideRecord(fingerprint, { ...record, label, history: extendHistory(record.history, label) });
    }
    if (!overridden.length) return;
    const textContent = `Later labels, from labels.csv or the model, replaced the answers that this browser had for ${overridden.join(", ")}.`;
    Object.assign(getElement("notice"), { hidden: false, textContent });
  }

  // Reads before writing, because another tab may have changed labels. Some browsers deny storage to file: URLs.
  function syncStorage(editRecords = () => {}) {
    try {
      if (isStorageAvailable) records = JSON.parse(localStorage.getItem(storageKey) ?? "{}");
    } catch {
      isStorageAvailable = false;
    }
    mergeKnownLabels();
    try {
      editRecords();
    } finally {
      try {
        localStorage.setItem(storageKey, JSON.stringify(records));
      } catch {
        isStorageAvailable = false;
      }
      const pairs = Object.values(predictions).map(({ row, fingerprint }) => [row, getLabel(fingerprint)]);
      store.labels = new Map(pairs.filter(([, label]) => label !== null));
      const count = Object.entries(records).filter(differsFromModel).length;
      getElement("count").textContent = count ? formatCount(count, "answer") : "";
      saveButton.disabled = !listExports().length;
    }
  }

  const store = {
    get classes() {
      return [...new Set([...classes, ...store.labels.values()])];
    },
    history: [],
    get queue() {
      return suggestedRows.filter((row) => !store.labels.has(row) && !skippedRows.has(row)).map(store.getPrediction);
    },
    getPrediction: (row) => predictions[row],
    loadImage(row) {
      const src = images[row] ?? document.querySelector(`.thumbnail[data-row="${row}"] img`)?.src;
      return src ? createElement("img", { src }) : null;
    },
    applyEdit({ changes, skipped = [] }) {
      syncStorage(() => {
        for (const { row, label, replaces } of changes) {
          const { path, fingerprint } = predictions[row];
          const current = getLabel(fingerprint);
          if (current !== replaces) {
            const state = current === null ? "now has no label" : `is now labelled ${current}`;
            throw Object.assign(new Error(`Not saved: ${path} was changed elsewhere, and ${state}.`), { isStale: true });
          }
          const history = extendHistory(records[fingerprint]?.history ?? [], replaces, label);
          records[fingerprint] = { ...records[fingerprint], path, label, history };
        }
      });
      for (const [row, isSkipped] of skipped) skippedRows[isSkipped ? "add" : "delete"](row);
    },
  };

  // A leading apostrophe keeps a spreadsheet from evaluating the cell.
  function formatCell(text) {
    const cell = new RegExp(formulaPattern).test(text) ? `'${text}` : text;
    return /[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell;
  }

  saveButton.addEventListener("click", () => {
    syncStorage(() => listExports().forEach(([, record]) => (record.isSaved = true)));
    const rows = listExports().map(([fingerprint, { path, label, history }]) => [path, label ?? "", fingerprint, history.join("|")]);
    const lines = [["path", "label", "bnc_fingerprint", "bnc_history"], ...rows].map((row) => row.map(formatCell).join(",") + "\n");
    createElement("a", { href: URL.createObjectURL(new Blob(lines, { type: "text/csv" })), download: "labels.csv" }).click();
  });

  addEventListener("beforeunload", (event) => {
    if (!isStorageAvailable && listExports().length) event.preventDefault();
  });

  syncStorage();
  startController(store);
}
