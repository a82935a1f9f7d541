#compdef carpool
# Completion of carpool for zsh. Commands and options are read from its own help.

# _carpool_ask LISTING KEY [PATTERN]: offers one field of each row. With CARPOOL_SOCKET set, no
# daemon is started.
_carpool_ask() {
    local folder=${TMPDIR:-/tmp}/carpool-$EUID names expl
    [[ ! -O $XDG_RUNTIME_DIR ]] || folder=$XDG_RUNTIME_DIR/carpool
    [[ -n $CARPOOL_SOCKET || -O $folder ]] || return
    names=(${(f)"$(CARPOOL_SOCKET=${CARPOOL_SOCKET:-$folder/socket} timeout 2 $program $1 --json \
        2>/dev/null | sed -nE '/^ *"'$2'": "(.*)",?$/ { s//\1/; s/\\(.)/\1/g; p; }')"})
    _wanted $1 expl $2 compadd -- ${(M)names:#${~3:-*}}
}

_carpool() {
    local program=${${(Q)words[1]}/#\~/$HOME} command=$words[2] option value choices
    if ((CURRENT == 2)) || [[ $command == help ]]; then
        choices=(${(f)"$($program --help | sed -nE 's/^  ([a-z]+) +/\1:/p')"})
        [[ $PREFIX != -* ]] || choices=(--help --version)
        _describe command choices
        return
    fi

    local -A values=(
        --device '{compadd host; _carpool_ask devices name "*[0-9]"}'
        --priority '(high normal low)'
        --preempt '(gate slice guard)'
        --name '{_carpool_ask ps job}'
        --model _files
        --socket _files
        --config _files
    )
    local -aU specifications=(--help)
    $program $command --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]*( [A-Z[])?' | sort -r |
        while read -r option value; do
            ((${specifications[(I)\*$option=*]})) ||
                specifications+=("*$option${value:+=:${option#--}:${values[$option]- }}")
        done
    case $command in
    rm | export) specifications+=('*:segment:{_carpool_ask ls name}') ;;
    serve) specifications+=('*:model:_files') ;;
    load) specifications+=(':segment:{_carpool_ask ls name}' ':path:_files') ;;
    set | sleep | wake) specifications+=(':job:{_carpool_ask ps job}') ;;
    bench) specifications+=('*:suite:(blocks small tcp latency attach load alloc elastic sleep scale switch kernels)') ;;
    run) specifications+=('(-):program:_command_names -e' '*::arguments:_normal') ;;
    *) specifications+=('*: : ') ;;
    esac
    shift words
    ((CURRENT--))
    _arguments -S : $specifications
}

_carpool "$@"
