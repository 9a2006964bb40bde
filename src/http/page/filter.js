// Selection of GPUs by the filter query and by the URL fragment.

const FIELD_NAMES = ["gpu", "mig", "job", "namespace", "pod", "container", "user", "account", "partition", "label"];
const INTEGER_PATTERN = /^\d+$/;

/**
 * Returns the searchable values of `gpu` in lower case, each with its field name. The field name of a
 * pod label's value is the label's key.
 * @param {Gpu} gpu @returns {SearchField[]}
 */
function listSearchFields({ uuid, name, vendor, pci_bus_id, stalled, verdict, clocks, mig, allocations }) {
  const isDrifted = Object.values(clocks?.settings ?? {}).some(({ drift }) => drift);
  const fields = [
    ...["gpu", uuid, name, vendor, pci_bus_id, stalled && "stalled"].map((value) => ["gpu", value]),
    ...[verdict.state, isDrifted && "drifted"].map((value) => ["gpu", value]),
    ...mig.flatMap((device) => [device.uuid, device.profile].map((value) => ["mig", value])),
    ...allocations.flatMap((allocation) => [
      ["job", allocation.job_id],
      ["namespace", allocation.namespace],
      ["pod", allocation.pod && formatOwner(allocation)],
      ["container", allocation.container],
      ["user", allocation.user],
      ["account", allocation.account],
      ["partition", allocation.partition],
      ...formatPodLabels(allocation).map((label) => ["label", label]),
      ...Object.entries(allocation.labels ?? {}),
    ]),
  ];
  return fields.flatMap(([name, value]) =>
    name && value ? [{ name: name.toLowerCase(), value: value.toLowerCase() }] : [],
  );
}

/**
 * Splits `clause` into terms. A field name applies to the next token, or to the text after `:` or `=`.
 * @param {string} clause @param {Set<string>} fieldNames @returns {SearchTerm[]}
 */
function parseClause(clause, fieldNames) {
  // "·" separates the values on a card, so it occurs in copied text.
  const tokens = clause.replace(/(?<!\S)(gpu|job)(\d+)(?!\S)/g, "$1 $2").match(/[^\s·]+/g) ?? [];
  const terms = [];
  for (let token = tokens.shift(); token; token = tokens.shift()) {
    const [, prefix, suffix] = token.match(/^([^:=]*)[:=]?(.*)$/) ?? [];
    if (!fieldNames.has(prefix)) terms.push({ text: token });
    else if (suffix || tokens.length) terms.push({ fieldName: prefix, text: suffix || (tokens.shift() ?? "") });
    else terms.push({ text: prefix });
  }
  return terms;
}

/** @param {Gpu} gpu @param {SearchField[]} fields @param {SearchTerm} term */
function matchesTerm(gpu, fields, { fieldName, text }) {
  // An integer must match an ID exactly. As a substring, "3" would match every UUID that contains a 3.
  if (INTEGER_PATTERN.test(text)) {
    const hasIndex = gpu.index === Number(text);
    // The ID of an array job or a PBS job continues after its number, as in "42_1" and "42.server".
    const hasJob = fields.some(({ name, value }) => name === "job" && value.split(/\D/)[0] === text);
    if (!fieldName) return hasIndex || hasJob;
    if (fieldName === "gpu") return hasIndex;
    if (fieldName === "job") return hasJob;
    if (fieldName === "mig") return gpu.mig.some(({ id }) => id === Number(text));
  }
  // "gpu" is also a word of ordinary queries, as in "gpu ada", so it does not restrict text to a field.
  if (fieldName && fieldName !== "gpu")
    return fields.some(({ name, value }) => name === fieldName && value.includes(text));
  return fields.some(({ name, value }) => name === text || value.includes(text));
}

/**
 * Returns the cards that match all terms of at least one comma-separated clause of `query`.
 * @param {GpuCard[]} cards @param {string} query
 */
function filterCards(cards, query) {
  if (!query) return cards;
  const fieldLists = cards.map(({ gpu }) => listSearchFields(gpu));
  const fieldNames = new Set([...FIELD_NAMES, ...fieldLists.flat().map(({ name }) => name)]);
  const clauses = query
    .toLowerCase()
    .split(",")
    .map((clause) => parseClause(clause, fieldNames))
    .filter((terms) => terms.length);
  if (!clauses.length) return cards;
  return cards.filter(({ gpu }, index) =>
    clauses.some((terms) => terms.every((term) => matchesTerm(gpu, fieldLists[index], term))),
  );
}

/** Returns the card that the URL fragment identifies, by GPU UUID or index. @param {GpuCard[]} cards */
function findLinkedCard(cards) {
  const fragment = location.hash.slice(1).toLowerCase();
  /** @param {Gpu} gpu */
  const listFragments = (gpu) => [getCardId(gpu), encodeURIComponent(getCardId(gpu)), `gpu-${gpu.index}`];
  return cards.find(({ gpu }) => listFragments(gpu).some((candidate) => candidate.toLowerCase() === fragment));
}
