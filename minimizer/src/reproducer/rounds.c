/* The fault shows only after the same calls have been made before. */
int needs_another_round(void)
{
    static time_t end;
    if (!end)
        end = time(NULL) + PATIENCE / 3;
    return time(NULL) < end;
}
