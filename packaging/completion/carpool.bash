# Completion of carpool for bash. Commands and options are read from its own help.

# _carpool_ask LISTING KEY: one field of each row. With CARPOOL_SOCKET set, no daemon is started.
_carpool_ask() {
    local folder=${TMPDIR:-/tmp}/carpool-$EUID
    [[ ! -O ${XDG_RUNTIME_DIR-} ]] || folder=$XDG_RUNTIME_DIR/carpool
    [[ ${CARPOOL_SOCKET-} || -O $folder ]] || return 0
    CARPOOL_SOCKET=${CARPOOL_SOCKET:-$folder/socket} timeout 2 "$program" "$1" --json 2>/dev/null |
        sed -nE '/^ *"'"$2"'": "(.*)",?$/ { s//\1/; s/\\(.)/\1/g; p; }'
}

# Offers the lines of its input. They may be other people's names, so they are never evaluated.
_carpool_offer() {
    local line quoted typed=${word//\\/}
    [[ $word != [\"\']* ]] || typed=${word:1}
    while IFS= read -r line; do
        [[ $line == "$typed"* ]] || continue
        printf -v quoted %q "$line"
        case $word in
        [\"\']*) [[ $line == *[\"\'\`\$\\!]* ]] || COMPREPLY+=("$line") ;;
        *) COMPREPLY+=("${quoted:${#word}-${#tail}}") ;;
        esac
    done
}

_carpool() {
    # Bash splits words at ':' and '=', and replaces only the tail of the last.
    local program=${1/#\~/$HOME} tail=$2 words=() i rest=${COMP_LINE:0:COMP_POINT}
    for ((i = 0; i <= COMP_CWORD; i++)); do
        if ((i == 0)) || [[ $rest == [[:space:]]* ]]; then
            words+=("")
            rest=${rest#"${rest%%[![:space:]]*}"}
        fi
        words[-1]+=${rest:0:${#COMP_WORDS[i]}}
        rest=${rest:${#COMP_WORDS[i]}}
    done
    local command=${words[1]} word=${words[-1]} option=${words[-2]} help operands=0
    COMPREPLY=()
    if ((${#words[@]} == 2)) || [[ $command == help ]]; then
        _carpool_offer < <("$program" --help | sed -nE 's/^  ([a-z]+) .*/\1/p')
        [[ $word != -* ]] || _carpool_offer <<<$'--help\n--version'
        return
    fi

    help=$("$program" "$command" --help 2>/dev/null)
    for ((i = 2; i < ${#words[@]} - 1; i++)); do
        if [[ ${words[i]} == --?* ]]; then
            [[ $help != *"${words[i]} "[A-Z[]* ]] || ((++i))
        else
            ((++operands))
        fi
    done
    ((i == ${#words[@]})) || option=
    [[ $word != --*=* ]] || option=${word%%=*} word=${word#*=}
    if [[ $command == run ]] && ((operands)); then
        [[ ${words[-2]} != -- ]] || _carpool_offer < <(compgen -c -- "$word")
        compopt -o default
        return
    fi

    case $option in
    --device) _carpool_offer < <(echo host && _carpool_ask devices name | grep :) ;;
    --priority) _carpool_offer <<<$'high\nnormal\nlow' ;;
    --preempt) _carpool_offer <<<$'gate\nslice\nguard' ;;
    --name) _carpool_offer < <(_carpool_ask ps job) ;;
    --model | --socket | --config) compopt -o default ;;
    --*) ;;
    *)
        case $command:$operands:$word in
        *:*:-*) _carpool_offer < <(grep -oE -- '--[a-z][a-z-]*' <<<"$help --help" | sort -u) ;;
        rm:* | export:* | load:0:*) _carpool_offer < <(_carpool_ask ls name) ;;
        set:0:* | sleep:0:* | wake:0:*) _carpool_offer < <(_carpool_ask ps job) ;;
        bench:*) _carpool_offer < <(printf '%s\n' blocks small tcp latency attach load alloc sleep \
            elastic scale switch kernels) ;;
        run:*) _carpool_offer < <(compgen -c -- "$word") && compopt -o default ;;
        load:1:* | serve:*) compopt -o default ;;
        esac
        ;;
    esac
}

complete -F _carpool carpool
