// Paths start at the repository's root, where scripts/lint runs.
import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  { files: ["clients/**"], languageOptions: { globals: globals.node } },
  { files: ["crates/**"], languageOptions: { globals: globals.browser } },
];
