#include "cli/top/screen.h"

#include "base/error.h"
#include "base/util.h"
#include "cli/top/frame.h"

#define NCURSES_NOMACROS
#include <curses.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define CONTROL(letter) ((letter)&0x1f)

static SCREEN *terminal;
static bool has_unicode, coloured;
static attr_t attributes[INKS];
static int scrolled; /* lines of the frame that are above the screen */
static volatile sig_atomic_t signalled;

static void on_signal(int number) {
    (void)number;
    signalled = true;
}

static void choose_inks(void) {
    static const short backgrounds[1 + JOB_COLOURS] = {
        COLOR_WHITE, COLOR_GREEN, COLOR_CYAN, COLOR_YELLOW, COLOR_MAGENTA, COLOR_BLUE, COLOR_RED};
    const char *refusal = getenv("NO_COLOR");
    attributes[INK_STRONG] = attributes[INK_WARNING] = A_BOLD;
    attributes[INK_FAINT] = A_DIM;
    attributes[INK_TITLE] = A_REVERSE;
    coloured = !(refusal && *refusal) && has_colors() && start_color() == OK && COLOR_PAIRS > INKS;
    if (!coloured)
        return;
    init_pair(INK_WARNING, COLOR_RED, use_default_colors() == OK ? -1 : COLOR_BLACK);
    attributes[INK_WARNING] |= COLOR_PAIR(INK_WARNING);
    for (int ink = INK_SEGMENTS; ink < INKS; ink++) {
        short background = backgrounds[ink - INK_SEGMENTS];
        bool dark = background == COLOR_BLUE || background == COLOR_RED;
        init_pair((short)ink, dark ? COLOR_WHITE : COLOR_BLACK, background);
        attributes[ink] = COLOR_PAIR(ink);
    }
}

int screen_open(bool unicode) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        sigaction(endings[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
    struct winsize size = {0};
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col) {
        unsetenv("COLUMNS"); /* or curses would keep to these, whatever the window does */
        unsetenv("LINES");
    }
    terminal = newterm(NULL, stdout, stdin);
    if (!terminal)
        return fail(ENOTTY,
                    "the terminal \"%s\" is not known; set TERM, or get one plain frame with "
                    "'carpool top | cat'",
                    getenv("TERM"));
    has_unicode = unicode;
    cbreak();
    noecho();
    curs_set(0);
    keypad(stdscr, true);
    set_escdelay(50);
    choose_inks();
    return 0;
}

void screen_close(void) {
    endwin();
    delscreen(terminal);
}

static void show_at(int row, const canvas *canvas, ink ink, const char *text) {
    wattrset(stdscr, (int)attributes[ink]);
    mvwaddstr(stdscr, row, canvas->column, text);
}

static void show_in_title(canvas *canvas, ink ink, const char *text, int cells) {
    (void)cells;
    show_at(0, canvas, ink, text);
}

static void show_in_frame(canvas *canvas, ink ink, const char *text, int cells) {
    (void)cells;
    int row = 1 + canvas->line - scrolled;
    if (row >= 1 && row < LINES)
        show_at(row, canvas, ink, text);
}

static void draw_title(const char *summary, int lines) {
    canvas canvas = {.width = COLS, .unicode = has_unicode, .show = show_in_title};
    const char *hint = lines <= LINES - 1 ? "q quits"
                       : has_unicode      ? "↑↓ scroll, q quits"
                                          : "j k scroll, q quits";
    canvas_repeat(&canvas, INK_TITLE, " ", COLS);
    canvas.column = 0;
    canvas_print(&canvas, INK_TITLE, COLS >= 60 || !*summary ? "carpool  " : "");
    canvas_print(&canvas, INK_TITLE, summary);
    if (COLS - canvas.column >= canvas_measure(&canvas, hint) + 2)
        canvas_place(&canvas, INK_TITLE, hint, COLS - canvas.column, true);
}

/* Gives the number of lines that there are to see. */
static int draw_frame(const view *view, const char *trouble) {
    canvas canvas = {
        .width = COLS, .unicode = has_unicode, .fills = coloured, .show = show_in_frame};
    werase(stdscr);
    if (trouble) {
        canvas_paragraph(&canvas, INK_WARNING, "Waiting for the daemon:");
        canvas_paragraph(&canvas, INK_PLAIN, trouble);
    } else {
        frame_draw(view, &canvas);
    }
    return canvas.line;
}

void screen_draw(const view *view, const char *trouble) {
    int lines = draw_frame(view, trouble), furthest = MAX(lines - (LINES - 1), 0);
    if (scrolled > furthest) {
        scrolled = furthest;
        draw_frame(view, trouble);
    }
    char summary[TEXT_CAPACITY] = "";
    if (view->overview.device_count)
        frame_summarize(view, summary);
    draw_title(summary, lines);
    wrefresh(stdscr);
}

static int lines_for(int key) {
    int page = MAX(LINES - 2, 1);
    switch (key) {
    case KEY_DOWN:
    case 'j':
        return 1;
    case KEY_UP:
    case 'k':
        return -1;
    case KEY_NPAGE:
    case ' ':
        return page;
    case KEY_PPAGE:
        return -page;
    case KEY_HOME:
        return -scrolled;
    case KEY_END:
        return INT_MAX / 2;
    default:
        return 0;
    }
}

static short poll_keyboard(void) {
    struct pollfd keyboard = {.fd = STDIN_FILENO, .events = POLLIN};
    poll(&keyboard, 1, 0);
    return keyboard.revents;
}

bool screen_wait(instant deadline) {
    instant left = deadline - clock_now();
    wtimeout(stdscr, signalled || left <= 0 ? 0 : (int)(left / MILLISECOND) + 1);
    int key = wgetch(stdscr);
    int target = scrolled + lines_for(key);
    scrolled = MAX(target, 0);
    if (key == CONTROL('L'))
        clearok(curscr, true);
    return key != 'q' && key != 'Q' && !signalled && !(poll_keyboard() & ~POLLIN);
}

bool screen_is_wanted(void *unused) {
    (void)unused;
    return signalled || poll_keyboard();
}
