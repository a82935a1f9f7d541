/* The program that 'carpool bench' becomes, once it has checked the options. */
#include "bench/bench.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    suite *run;
} suites[] = {{"blocks", suite_blocks},   {"small", suite_small},     {"tcp", suite_tcp},
              {"latency", suite_latency}, {"attach", suite_attach},   {"load", suite_load},
              {"alloc", suite_alloc},     {"elastic", suite_elastic}, {"sleep", suite_sleep},
              {"scale", suite_scale},     {"switch", suite_switch},   {"kernels", suite_kernels}};

static bool is_named(const arguments *arguments, const char *suite) {
    for (int i = 0; i < arguments->suite_count; i++)
        if (strcmp(arguments->suites[i], suite) == 0)
            return true;
    return arguments->suite_count == 0 && strcmp(suite, "switch") != 0 &&
           strcmp(suite, "kernels") != 0;
}

static int run(const arguments *arguments) {
    static const column columns[] = {{"WORK", "work", CELL_TEXT},
                                     {"METHOD", "method", CELL_TEXT},
                                     {"TIME", "seconds", CELL_SECONDS},
                                     {"CPU", "cpu_seconds", CELL_SECONDS},
                                     {"GB/S", "gigabytes_per_second", CELL_DECIMAL},
                                     {"MESSAGES", "messages", CELL_DECIMAL},
                                     {"CARPOOL X", "carpool_speedup", CELL_DECIMAL},
                                     {0}};
    for (int i = 0; i < arguments->suite_count; i++) {
        size_t found = 0;
        while (found < COUNT_OF(suites) && strcmp(suites[found].name, arguments->suites[i]) != 0)
            found++;
        if (found == COUNT_OF(suites))
            return fail(EINVAL, "there is no suite \"%s\"; see 'carpool bench --help'",
                        arguments->suites[i]);
    }
    if (arguments->quick)
        trials_hurry();
    json_t *rows = json_array();
    int status = 0;
    for (size_t i = 0; i < COUNT_OF(suites) && status == 0; i++)
        if (is_named(arguments, suites[i].name))
            status = suites[i].run(arguments, rows);
    status = rows_print(status, json_incref(rows), columns, arguments->json);
    if (status == 0 && !arguments->json)
        status = limits_print(rows);
    json_decref(rows);
    return status;
}

static int parse(int count, char **words, arguments *arguments) {
    static const struct option options[] = {{"json", no_argument, NULL, 'j'},
                                            {"quick", no_argument, NULL, 'q'},
                                            {"device", required_argument, NULL, 'd'},
                                            {"model", required_argument, NULL, 'm'},
                                            {0}};
    static char spelled[DEVICE_NAME_CAPACITY];
    for (int letter; (letter = getopt_long(count, words, "", options, NULL)) > 0;) {
        if (letter == '?')
            return fail(EINVAL, "see 'carpool bench --help'");
        arguments->json |= letter == 'j';
        arguments->quick |= letter == 'q';
        if (letter == 'd')
            arguments->device = device_spell(optarg, spelled) == 0 ? spelled : optarg;
        if (letter == 'm')
            arguments->models[arguments->model_count++ % COUNT_OF(arguments->models)] = optarg;
    }
    arguments->suites = words + optind;
    arguments->suite_count = count - optind;
    return 0;
}

int main(int count, char **words) {
    arguments arguments = {0};
    int status = parse(count, words, &arguments) ?: run(&arguments);
    if (status == 0 && (fflush(stdout) || ferror(stdout)))
        status = fail_errno("cannot write the output");
    if (status < 0)
        fprintf(stderr, "carpool: %s\n", carpool_error());
    return status < 0;
}
