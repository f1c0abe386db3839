// Filtering by name, for charts and tables. Without a script, every row of a table shows.

/** A test of names, for text as a finding has it: a list of patterns, where * is anything. */
function nameFilter(text) {
  const patterns = text.toLowerCase().replace(/[.,;]\s*$/, "").split(/,\s+/);
  const escaped = (part) => part.replace(/[^\w\s]/g, "\\$&");
  const any = patterns.map((pattern) => pattern.trim().split(/\*+/).map(escaped).join(".*"));
  const expression = new RegExp(any.join("|"));
  return (name) => expression.test(name.toLowerCase());
}

function filterTensors(section) {
  const matches = nameFilter(section.querySelector("[type=search]").value);
  const isMatch = (row) => matches(row.querySelector("code").textContent);
  const faultOnly = section.querySelector("[name=fault]")?.checked;
  for (const group of section.querySelectorAll(".exponents tbody")) {
    const [head, ...members] = group.rows;
    const isOpen = head.querySelector("button")?.ariaExpanded === "true";
    for (const row of members) row.hidden = isMatch(head) ? !isOpen : !isMatch(row);
    const isFound = isMatch(head) || members.some((row) => !row.hidden);
    group.hidden = !isFound || (faultOnly && !group.classList.contains("fault"));
  }
}

for (const section of document.querySelectorAll(".tensors:has(.filters)")) {
  section.addEventListener("input", () => filterTensors(section));
  for (const button of section.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      button.ariaExpanded = button.ariaExpanded === "false";
      filterTensors(section);
    });
  }
}

// A name in a finding fills in every filter, and its link leads to the curves.
for (const link of document.querySelectorAll("a.name")) {
  link.addEventListener("click", () => {
    for (const search of document.querySelectorAll("[type=search]")) {
      search.value = link.textContent;
      search.dispatchEvent(new Event("input", { bubbles: true }));
    }
  });
}
