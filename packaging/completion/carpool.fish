# Completion of carpool for fish. Commands and options are read from its own help.

# One field of each row of a listing. With CARPOOL_SOCKET set, no daemon is started.
function __carpool_ask -a listing key
    set -l temporary $TMPDIR /tmp
    set -l folder $temporary[1]/carpool-(id -u)
    test -O "$XDG_RUNTIME_DIR"; and set folder $XDG_RUNTIME_DIR/carpool
    set -l socket $CARPOOL_SOCKET
    if test -z "$socket"
        test -O $folder; or return
        set socket $folder/socket
    end
    CARPOOL_SOCKET=$socket timeout 2 carpool $listing --json 2>/dev/null |
        string replace -rf '^ *"'$key'": "(.*)",?$' '$1' | string replace -ra '\\\\(.)' '$1'
end

function __carpool_values -a option word
    switch $option
        case --device
            echo host
            __carpool_ask devices name | string match '*:*'
        case --priority
            printf '%s\n' high normal low
        case --preempt
            printf '%s\n' gate slice guard
        case --name
            __carpool_ask ps job
        case --model --socket --config
            __fish_complete_path $word
    end
end

function __carpool_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l command "$words[2]"
    if contains -- $command '' help
        carpool --help | string replace -rf '^  ([a-z]+) +' '$1\t'
        string match -q -- '-*' $word; and printf '%s\n' --help --version
        return
    end

    set -l help (carpool $command --help 2>/dev/null)
    set -l option
    set -l operands
    for each in $words[3..]
        if set -q option[1]
            set option
        else if test $command = run; and set -q operands[1]; or not string match -q -- '--?*' $each
            set -a operands $each
        else if string match -qr -- (string escape --style=regex -- $each)' [A-Z[]' $help
            set option $each
        end
    end

    if set -q option[1]
        __carpool_values $option $word
    else if test $command = run; and begin
            set -q operands[1]; or not string match -q -- '-*' $word
        end
        test "$operands[1]" = --; and set -e operands[1]
        complete -C (string join -- ' ' (string escape -- $operands) "$word")
    else if set -l parts (string split -m 1 = -- (string match -- '--*' $word))
        printf '%s\n' $parts[1]=(__carpool_values $parts)
    else if string match -q -- '-*' $word
        string match -ra -- '--[a-z][a-z-]*' $help --help
    else
        switch $command:(count $operands)
            case 'rm:*' 'export:*' load:0
                __carpool_ask ls name
            case set:0 sleep:0 wake:0
                __carpool_ask ps job
            case 'bench:*'
                printf '%s\n' blocks small tcp latency attach load alloc elastic sleep scale switch kernels
            case load:1 'serve:*'
                __fish_complete_path $word
        end
    end
end

complete -c carpool -f -a '(__carpool_complete)'
