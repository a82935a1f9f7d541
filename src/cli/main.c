/* The command: finds the subcommand and reads its arguments. */
#include "base/settings.h"
#include "base/util.h"
#include "cli/cli.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

#define EXIT_USAGE 2

typedef struct subcommand {
    const char *name;
    int (*run)(const arguments *);
    const char *options; /* the letters of those that it takes; NULL if it reads its own */
    int least_words, most_words;
    const char *usage;
    const char *summary;
    const char *details;
} subcommand;

static const struct option options[] = {
    {"help", no_argument, NULL, 'h'},
    {"json", no_argument, NULL, 'j'},
    {"all", no_argument, NULL, 'a'},
    {"replace", no_argument, NULL, 'r'},
    {"force", no_argument, NULL, 'f'},
    {"detach", no_argument, NULL, 'D'},
    {"device", required_argument, NULL, 'd'},
    {"mode", required_argument, NULL, 'm'},
    {"pool", required_argument, NULL, 'p'},
    {"idle-exit", required_argument, NULL, 'i'},
    {"reserve", no_argument, NULL, 'R'},
    {"quota", required_argument, NULL, 'q'},
    {"priority", required_argument, NULL, 'P'},
    {"memory", required_argument, NULL, 'M'},
    {"timeout", required_argument, NULL, 't'},
    {"model", required_argument, NULL, 'o'},
    {"quick", no_argument, NULL, 'Q'},
    {"listen", required_argument, NULL, 'l'},
    {"name", required_argument, NULL, 'n'},
    {"share", required_argument, NULL, 's'},
    {"max-share", required_argument, NULL, 'x'},
    {"swap", no_argument, NULL, 'w'},
    {"preempt", required_argument, NULL, 'e'},
    {"socket", required_argument, NULL, 'S'},
    {"metrics", required_argument, NULL, 'c'},
    {"kernels", no_argument, NULL, 'k'},
    {"encrypt", no_argument, NULL, 'E'},
    {0},
};

#define SEGMENT_OPTIONS                                                                            \
    "  --device D     where to put it (default: host)\n"                                           \
    "  --replace      swap it in for a segment of that name; users of the old one keep theirs\n"   \
    "  --mode OCTAL   who may attach, as for a file (default: 600)\n"

#define JOB_OPTIONS                                                                                \
    "  --priority P             a whole number, or high (100), normal (0) or low (-100)\n"         \
    "  --share N                its weight among jobs of equal priority; 'none' lifts it\n"        \
    "  --max-share PERCENT      the most that it gets of a device's time; 'none' lifts it\n"       \
    "  --memory [DEVICE=]SIZE   its quota there, or on each device; 'none' lifts it\n"

static const subcommand subcommands[] = {
    {"serve", command_serve, NULL, 0, INT_MAX, "[NAME=]MODEL... [OPTIONS] [-- VLLM_OPTIONS...]",
     "serve more vLLM models than fit, behind one OpenAI endpoint",
     "  A model is a folder, or a name on Hugging Face. It needs the Python package and vLLM.\n"
     "  --host H             the address to listen on (default: 127.0.0.1)\n"
     "  --port P             the port, or 0 for any that is free (default: 8000)\n"
     "  --config FILE        a TOML file of models, each with its options, priority and device\n"
     "  --api-key KEY        what clients must send (default: VLLM_API_KEY, or none)\n"
     "  --max-request SIZE   the largest body of a request (default: 32M)\n"
     "  --verbose            show all that the servers print\n"},
    {"devices", command_devices, "j", 0, 0, "[--json]", "show each device's pool", ""},
    {"load", command_load, "drm", 2, 2, "NAME PATH [--device D] [--replace] [--mode OCTAL]",
     "load a safetensors file, a model folder or repo id, or any file as bytes", SEGMENT_OPTIONS},
    {"ls", command_ls, "ja", 0, 0, "[--all] [--json]", "list segments",
     "  --all          of every namespace\n"},
    {"rm", command_rm, "d", 1, INT_MAX, "NAME... [--device D]",
     "remove names; memory goes when its last user lets go", ""},
    {"export", command_export, "ldE", 1, INT_MAX,
     "NAME... --listen ADDRESS [--device D] [--encrypt]",
     "offer segments to other machines, until interrupted",
     "  --listen ADDRESS   such as 0.0.0.0:7000; those who pull need the same CARPOOL_SECRET_FILE\n"
     "  --device D         which, if a name is on several\n"
     "  --encrypt          with TLS; those who pull must too\n"},
    {"pull", command_pull, "drmE", 2, 2,
     "ADDRESS NAME [--device D] [--replace] [--mode OCTAL] [--encrypt]",
     "copy an exported segment into this machine's pool",
     SEGMENT_OPTIONS "  --encrypt      with TLS; the export must too\n"},
    {"ps", command_ps, "jk", 0, 0, "[--kernels] [--json]", "list the processes that use the daemon",
     "  --kernels      list their kernels: launches, time, level, and the share that was cut\n"},
    {"top", command_top, "", 0, 0, "", "watch each device's memory and time, by job", ""},
    {"doctor", command_doctor, "j", 0, 0, "[--json]",
     "check the daemon's books, and say what slows this machine down", ""},
    {"run", command_run, "nPsxMwe", 1, INT_MAX, "[OPTIONS] [--] COMMAND...",
     "run an unmodified CUDA or OpenCL program as a job",
     "  --name JOB               runs with one name are one job (default: the program's, "
     "alone)\n" JOB_OPTIONS
     "  --swap                   let its CUDA memory sleep while others need the card\n"
     "  --preempt LEVEL          where it can be stopped: between commands (gate; CUDA's "
     "default),\n"
     "                           slices of a kernel (slice; OpenCL's), or within one (guard)\n"},
    {"set", command_set, "PsxM", 1, 1,
     "JOB|PID [--priority P] [--share N] [--max-share PERCENT] [--memory ...]",
     "change a running job's priority, shares or quota", JOB_OPTIONS},
    {"sleep", command_sleep, "t", 1, 1, "JOB|PID [--timeout SECONDS]",
     "have a job that takes turns give its memory back",
     "  --timeout SECONDS   how long to wait for its turns to end and for the copying (default: "
     "60)\n"},
    {"wake", command_wake, "t", 1, 1, "JOB|PID [--timeout SECONDS]",
     "make such a job resident ahead of its next turn",
     "  --timeout SECONDS   how long to wait for room and for the copying (default: 60)\n"},
    {"bench", command_bench, "jdoQ", 0, INT_MAX,
     "[SUITE...] [--device D] [--model M]... [--quick] [--json]",
     "measure this machine, beside its limits",
     "  Suites: blocks, small, tcp, latency, attach, load, alloc, elastic, sleep and scale, which\n"
     "  are the default; switch, which needs PyTorch and transformers; and kernels, which needs\n"
     "  OpenCL. They need 6 GiB of memory and 2 GiB of disk.\n"
     "  --quick      one round of each: it shows that they run, and no more\n"
     "  --device D   for load, alloc, elastic, sleep and switch (default: host)\n"
     "  --model M    twice, for switch: a folder or a name on Hugging Face (default: two "
     "GPT-2s)\n"},
    {"daemon", command_daemon, "piDRqSc", 0, 0, "[OPTIONS]", "run the daemon in the foreground",
     "  --pool DEVICE=SIZE    such as host=16G or cuda:0=50% (default: 90% of a GPU, and of the\n"
     "                        host's free memory)\n"
     "  --reserve             take the cards' pools now, and the host's if it is given a size\n"
     "  --quota RULE          [USER@][DEVICE=]SIZE: what that user, or each, may take\n"
     "  --socket RULE         PATH[,max-priority=P][,memory=[DEVICE=]SIZE]...: a further socket,\n"
     "                        whose tenants share these limits and administer nothing\n"
     "  --metrics ADDRESS     serve /metrics for Prometheus, such as on 127.0.0.1:9478\n"
     "  --idle-exit SECONDS   exit after holding nothing for this long (default: never)\n"},
    {"restart", command_restart, "f", 0, 0, "[--force]",
     "replace the daemon with the installed version; nothing is lost",
     "  --force        even though a card's driver cannot keep its segments\n"},
    {"stop", command_stop, "f", 0, 0, "[--force]", "stop the daemon",
     "  --force        even though segments exist; their names are lost\n"},
};

void complain(void) {
    fprintf(stderr, "carpool: %s\n", carpool_error());
}

#define PRINT_SETTING(name, help) fprintf(out, "  %-21s%s\n", "CARPOOL_" #name, help);

static void print_overview(FILE *out) {
    fputs("Usage: carpool COMMAND [ARGUMENTS]\n\nCommands:\n", out);
    for (size_t i = 0; i < COUNT_OF(subcommands); i++)
        fprintf(out, "  %-9s%s\n", subcommands[i].name, subcommands[i].summary);
    fputs("\nEnvironment:\n", out);
    SETTINGS(PRINT_SETTING)
    fputs("\nSee 'carpool COMMAND --help', and 'carpool --version'.\n", out);
}

/* As the daemon and Python spell it. One that is unknown is left for its user to refuse. */
static const char *spell_device(const char *name) {
    static char spelled[DEVICE_NAME_CAPACITY];
    return device_spell(name, spelled) == 0 ? spelled : name;
}

static int store(arguments *arguments, int letter) {
    arguments->json |= letter == 'j';
    arguments->all |= letter == 'a';
    arguments->replace |= letter == 'r';
    arguments->force |= letter == 'f';
    arguments->detach |= letter == 'D';
    arguments->device = letter == 'd' ? spell_device(optarg) : arguments->device;
    arguments->mode = letter == 'm' ? optarg : arguments->mode;
    arguments->idle_exit = letter == 'i' ? optarg : arguments->idle_exit;
    arguments->listen = letter == 'l' ? optarg : arguments->listen;
    arguments->quick |= letter == 'Q';
    arguments->reserve |= letter == 'R';
    arguments->priority = letter == 'P' ? optarg : arguments->priority;
    arguments->timeout = letter == 't' ? optarg : arguments->timeout;
    arguments->name = letter == 'n' ? optarg : arguments->name;
    arguments->share = letter == 's' ? optarg : arguments->share;
    arguments->max_share = letter == 'x' ? optarg : arguments->max_share;
    arguments->preempt = letter == 'e' ? optarg : arguments->preempt;
    arguments->metrics = letter == 'c' ? optarg : arguments->metrics;
    arguments->swap |= letter == 'w';
    arguments->kernels |= letter == 'k';
    arguments->encrypt |= letter == 'E';
    repeated *list = letter == 'p'   ? &arguments->pools
                     : letter == 'q' ? &arguments->quotas
                     : letter == 'M' ? &arguments->memories
                     : letter == 'o' ? &arguments->models
                     : letter == 'S' ? &arguments->sockets
                                     : NULL;
    if (list && list->count == MAX_REPEATS)
        return fail(EINVAL, "an option is given more than %d times", MAX_REPEATS);
    if (list)
        list->values[list->count++] = optarg;
    return 0;
}

/* For a subcommand that reads its own options. Gives 1 if help is asked for. */
static int pass_on(int count, char **words, arguments *arguments) {
    for (int i = 1; i < count && strcmp(words[i], "--") != 0; i++)
        if (strcmp(words[i], "--help") == 0 || strcmp(words[i], "-h") == 0)
            return 1;
    arguments->words = words + 1;
    arguments->word_count = count - 1;
    return 0;
}

/* Gives 1 if help is asked for. */
static int parse(const subcommand *subcommand, int count, char **words, arguments *arguments) {
    int status = 0, index = 0;
    const char *letters = subcommand->run == command_run ? "+:h" : ":h"; /* "+": the rest is its */
    for (int letter;
         status == 0 && (letter = getopt_long(count, words, letters, options, &index)) > 0;) {
        if (letter == 'h')
            return 1;
        if (letter == ':')
            return fail(EINVAL, "%s needs a value", words[optind - 1]);
        if (letter == '?' && optopt && strncmp(words[optind - 1], "--", 2) != 0)
            return fail(EINVAL, "'%s' has no option -%c", subcommand->name, optopt);
        if (letter == '?')
            return fail(EINVAL, "'%s' has no option %s", subcommand->name, words[optind - 1]);
        if (!strchr(subcommand->options, letter))
            return fail(EINVAL, "'%s' has no option --%s", subcommand->name, options[index].name);
        status = store(arguments, letter);
    }
    arguments->words = words + optind;
    arguments->word_count = count - optind;
    if (arguments->word_count < subcommand->least_words)
        return fail(EINVAL, "'%s' needs more arguments", subcommand->name);
    if (subcommand->run == command_export && !arguments->listen)
        return fail(EINVAL, "give --listen");
    if (subcommand->run == command_set && !arguments->priority && !arguments->share &&
        !arguments->max_share && !arguments->memories.count)
        return fail(EINVAL, "give --priority, --share, --max-share or --memory");
    if (arguments->word_count > subcommand->most_words)
        return fail(EINVAL, "'%s' does not expect \"%s\"", subcommand->name,
                    arguments->words[subcommand->most_words]);
    return status;
}

static int run(const subcommand *subcommand, int count, char **words) {
    arguments arguments = {.line = words - 1};
    int status = subcommand->options ? parse(subcommand, count, words, &arguments)
                                     : pass_on(count, words, &arguments);
    if (status < 0)
        complain();
    if (status != 0)
        fprintf(status < 0 ? stderr : stdout, "Usage: carpool %s %s\n", subcommand->name,
                subcommand->usage);
    if (status > 0)
        printf("\n  %s\n%s%s", subcommand->summary, *subcommand->details ? "\n" : "",
               subcommand->details);
    if (status != 0)
        return status < 0 ? EXIT_USAGE : 0;
    status = subcommand->run(&arguments);
    if (status == 0 && (fflush(stdout) || ferror(stdout)))
        status = fail_errno("cannot write the output");
    if (status < 0)
        complain();
    return status < 0;
}

int main(int count, char **words) {
    if (count < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    if (count == 3 && strcmp(words[1], "help") == 0) {
        words[1] = words[2];
        words[2] = "--help";
    }
    const char *name = words[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_overview(stdout);
        return 0;
    }
    if (strcmp(name, "--version") == 0) {
        printf("carpool %s\n", carpool_version());
        return 0;
    }
    for (size_t i = 0; i < COUNT_OF(subcommands); i++)
        if (strcmp(name, subcommands[i].name) == 0)
            return run(&subcommands[i], count - 1, words + 1);
    error_set("there is no command \"%s\"; see 'carpool --help'", name);
    complain();
    return EXIT_USAGE;
}
