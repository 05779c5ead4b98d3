# Bash completion for shoal. Commands and flags come from --help, so they are always those of the program.
# shellcheck shell=bash

_shoal() {
  local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} command=${COMP_WORDS[1]}
  local help choices=
  if [ "$COMP_CWORD" = 1 ]; then
    choices="--help --version $("$1" --help | sed -nE '/^Commands:/,/^$/s/^  ([a-z]+) .*/\1/p')"
  elif [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " != *" -- "* ]] && help=$("$1" "$command" --help 2>/dev/null); then
    if [[ $word == -* ]]; then
      choices=$(sed -nE 's/^  ([-a-zA-Z]+,)?(--[a-z-]+).*/\2/p' <<<"$help")
    elif [[ $previous =~ ^--[a-z-]+$ ]]; then
      choices=$(sed -nE "s/^  $previous ([a-z0-9-]+(\\|[a-z0-9-]+)+)( .*|\$)/\\1/p" <<<"$help" | tr '|' ' ')
    fi
  fi
  # With no choices, the shell completes the names of files.
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _shoal shoal
