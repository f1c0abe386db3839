// The table of tensors: its filters, and groups that open. Without a script, every row shows.

function setUpTensors(section) {
  const groups = [...section.querySelectorAll(".exponents tbody")];
  if (!groups.length) return;
  const search = searchBox("tensors");
  const filters = element("div", { class: "filters" }, search);
  const faultOnly = section.querySelector(".fault") && checkbox(filters, "At fault only");
  section.querySelector(".exponents").before(filters);

  function update() {
    const matches = nameFilter(search.value);
    const isMatch = (row) => matches(row.querySelector("code").textContent);
    for (const group of groups) {
      const [head, ...members] = group.rows;
      const isOpen = head.querySelector("button")?.getAttribute("aria-expanded") === "true";
      const isWhole = isMatch(head);
      for (const row of members) row.hidden = isWhole ? !isOpen : !isMatch(row);
      const isFound = isWhole || members.some((row) => !row.hidden);
      group.hidden = !isFound || (faultOnly?.checked && !group.classList.contains("fault"));
    }
  }

  section.addEventListener("input", update);
  for (const button of section.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") === "false");
      update();
    });
  }
  update();
}

document.querySelectorAll(".tensors").forEach(setUpTensors);
