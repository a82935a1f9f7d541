/* What an OpenCL compiler reads besides the source. */
#pragma once

/* Gives the options, with their macros as directives, and every file that the source could include.
 * The caller frees it. NULL if a file is not found or is named by a macro, or memory has run out.
 */
char *includes_gather(const char *source, const char *options);
